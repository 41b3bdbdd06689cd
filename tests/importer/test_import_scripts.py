"""Small model-written launch scripts, one for each habit that public scripts have."""

import json
import random
from pathlib import Path

import pytest
from helpers import command

import trainnb
from trainnb.cluster.site.files import load_profile

TRAINER = "run_glue.py --per_device_train_batch_size 4 --gradient_accumulation_steps 2 --num_train_epochs 1"
MEGATRON = "pretrain_gpt.py --seq-length 64 --train-iters 100 --micro-batch-size 2"


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Imports `body`, whose first line is line 2, from a folder that also holds `files`."""
    monkeypatch.chdir(tmp_path)

    def read(body, files=None, **options):
        for name, content in {"train.sh": f"#!/bin/bash\n{body}\n", **(files or {})}.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(content if isinstance(content, str) else json.dumps(content, indent=1), "utf-8")
        return trainnb.import_script("train.sh", **options)

    return read


def problems(imported):
    return [str(finding) for finding in imported.findings if finding.level != "note"]


@pytest.mark.parametrize(
    "launch, nodes, processes",
    [
        ("python", 1, 1),
        ("CUDA_VISIBLE_DEVICES=0,1 python3.11 -u", 1, 2),
        ("nohup env A=1 torchrun --standalone --nproc-per-node=8", 1, 8),
        ("python -m torch.distributed.launch --use_env --nnodes 2 --nproc_per_node 4 --node_rank $RANK", 2, 4),
        ("torchrun $UNKNOWN_OPTIONS", None, None),
        ("$PYTHON", 1, 1),
        ("deepspeed --num_gpus=4", 1, 4),
        ("deepspeed --include localhost:0,2,3 --master_port 1234", 1, 3),
        ("deepspeed", 1, None),
        ("printf 'a slots=8\\nb slots=8\\n' > hosts; deepspeed -H hosts", 2, 8),
        ("accelerate launch --multi_gpu --num_machines 2 --num_processes 16", 2, 8),
        ("mpirun -np 16 -H a:8,b:8 -x PATH -mca pml ob1 --bind-to none python", 2, 8),
        ("mpiexec -n 12 --map-by ppr:4:node python", 3, 4),
        ("#SBATCH -N2\n#SBATCH --ntasks-per-node 4\nsrun python", 2, 4),
        ("#SBATCH -n 8 --ntasks-per-node=4 --gpus-per-task=1\nsrun -ul python", 2, 4),
        (
            "#SBATCH\t--nodes=3-3 # 3\n#SBATCH -G a100:12\nsrun torchrun --nnodes $SLURM_NNODES --nproc gpu",
            3,
            4,
        ),
        ("#SBATCH --node 2\n##SBATCH --nodes=9\n#SBATCH --nodes 2 --gpus-per-n=2\nsrun python", 2, 2),
        ("srun -N 2 --gres gpu:2 --ntasks-per-node=2 singularity exec --nv -B /a,/b i.sif python", 2, 2),
        ("docker run --rm --gpus all -v /a:/a image torchrun --nproc_per_node 2", 1, 2),
        ("#SBATCH -N 1 --ntasks-per-node 2\nsrun apptainer exec $IMAGE python", 1, 2),
        ("torchrun --nnodes ${SLURM_NNODES:-1} --nproc_per_node ${SLURM_GPUS_ON_NODE:-4}", 1, 4),
        ("timeout 5h conda run -n x taskset -c 0-3 torchrun --nproc_per_node=$((2 * 3))", 1, 6),
    ],
)
def test_launchers(read, launch, nodes, processes):
    imported = read(f"{launch} {TRAINER}")
    total = nodes and processes and 8 * nodes * processes
    assert [imported.plan[key] for key in ("nodes", "processes", "global_batch_size")] == [nodes, processes, total]
    assert not [finding for finding in imported.findings if finding.level == "error"]


@pytest.mark.parametrize(
    "body, expected",
    [
        (
            f"python {TRAINER} \\\n--learning_rate 1e-4 \\\n--learning_rate=2e-4",
            "warning: line 3: --learning_rate 1e-4 conflicts with --learning_rate 2e-4 (line 4), which wins",
        ),
        (f"python {TRAINER} --max_steps 9", "warning: line 2: --num_train_epochs 1 conflicts with --max_steps 9"),
        (f"python {TRAINER} --rank 8 --rank 16", "warning: line 2: --rank 8 conflicts with --rank 16"),
        (f"python {TRAINER} --fp16 --bf16", "warning: line 2: --fp16 conflicts with --bf16"),
        (f"N=4\nN=8\npython {TRAINER} --seed $N", "warning: line 3: N=8 replaces N=4 (line 2)"),
        (f"#SBATCH -p a\n#SBATCH --partition=b\npython {TRAINER}", "warning: line 3: --partition=b contradicts"),
        (f"MASTER_PORT=1\npython {TRAINER}", "warning: line 2: MASTER_PORT=1 is set but never used"),
        (
            f"torchrun --nproc_per_node 8 {MEGATRON} --global-batch-size 24",
            "error: line 2: --global-batch-size 24 cannot be made",
        ),
        (
            f"torchrun --nproc_per_node 6 {MEGATRON} --tensor-model-parallel-size 4 --global-batch-size 12",
            "error: line 2: --tensor-model-parallel-size 4 needs a multiple",
        ),
        (
            "python b.py --bert_model x --phase2 --train_batch_size 10 --gradient_accumulation_steps 4",
            "error: line 2: --train_batch_size 10 cannot be made",
        ),
        (
            f"#SBATCH --gres=gpu:4\ntorchrun --nproc_per_node 8 {TRAINER}",
            "error: line 3: a node runs 8 workers and has 4 GPUs",
        ),
        (
            f"#SBATCH --gres=gpu:4\ntorchrun --nproc_per_node 2 {TRAINER}",
            "warning: line 3: a node runs 2 workers and has 4 GPUs",
        ),
        (
            f"#SBATCH -N 1\nsrun torchrun --nnodes 2 {TRAINER}",
            "error: line 3: torchrun is set up for 2 nodes, but Slurm gives 1",
        ),
        (f"#SBATCH -N 2\ntorchrun --nnodes 2 {TRAINER}", "error: line 3: torchrun waits for 2 nodes, but without srun"),
        (
            f"#SBATCH --ntasks-per-node=4\nsrun torchrun --nproc_per_node 4 {TRAINER}",
            "error: line 3: srun starts 4 tasks",
        ),
        (
            "#SBATCH --ntasks-per-node=2\nsrun python a.py --gpus 4 --max_epochs 1",
            "error: line 3: --gpus 4 asks for 4 workers",
        ),
        (
            f"accelerate launch --num_machines 2 --num_processes 3 {TRAINER}",
            "error: line 2: --num-processes=3 counts all",
        ),
        (f"python {MEGATRON} --save-interval 500", "warning: line 2: A checkpoint every 500 updates never comes"),
        (f"T=`date +%F`\npython {MEGATRON} --load /out/$T", "warning: line 3: --load can never resume"),
        (
            f"python {TRAINER} --output_dir /o/$SLURM_JOB_ID --resume_from_checkpoint true",
            "warning: line 2: --resume_from_checkpoint can never",
        ),
        (f"#SBATCH -c 8\nsrun python {TRAINER} --dataloader_num_workers 9", "warning: line 3: 9 loader workers"),
        (f"(python {TRAINER}) |& tee log", "warning: line 2: the pipe to tee hides a failure"),
        (f"#SBATCH -t 1:00:00\npython {TRAINER}", "warning: line 2: there is a time limit"),
        (f"set -e\n#SBATCH -N 2\npython {TRAINER}", "warning: line 3: sbatch ignores this #SBATCH line"),
        (f"#SBATCH -J $NAME\npython {TRAINER}", "warning: line 2: sbatch does not expand variables"),
        (f"python {TRAINER} \\ \n  --bf16", "error: line 3: --bf16 is run as a command"),
        (f"python {TRAINER} \\\n  # --fp16 \\\n  --bf16", "error: line 4: --bf16 is run as a command"),
        (f"SEED = 1\npython {TRAINER}", "error: line 2: SEED is run as a command"),
        (f"python {TRAINER} --seed $((3 * 0.5))", "error: line 2: bash cannot compute"),
        (f"OUT=<your folder>\npython {TRAINER} --output_dir $OUT", "error: line 2: <your folder> is a placeholder"),
        (
            f'[ -z "$DATA" ] && exit 1\npython {TRAINER}',
            "warning: line 2: with these variables and arguments the script exits",
        ),
        (
            f"python {TRAINER} --deepspeed '{{\"train_micro_batch_size_per_gpu\": 2}}'",
            "error: line 2: --per_device_train_batch_size 4 conflicts",
        ),
        (
            f"echo '{{\"a\" 1}}' > ds.json\npython {MEGATRON} --global-batch-size 2 --deepspeed_config ds.json",
            "error: line 2: ds.json, line 1: not valid JSON",
        ),
    ],
)
def test_each_fault_is_the_only_finding(read, body, expected):
    (found,) = problems(read(body))
    assert found.startswith(expected)


@pytest.mark.parametrize(
    "body",
    [
        f"set -euo pipefail\npython {TRAINER} 2>&1 | tee log",
        f"#SBATCH -t 60\npython {MEGATRON} --save /out --load /out --save-interval 100",
        f"#SBATCH --requeue\npython {MEGATRON} --load /out/$SLURM_JOB_ID",
        f'N=1\nif [ -n "$BIG" ]; then N=2; fi\nF=a\nX=$(cat $F)\npython {TRAINER} --seed $N --cache_dir $X',
        f"export OMP_NUM_THREADS=1\nWANDB_MODE=offline python {TRAINER} --save_steps 10 --save_steps 10",
        f"#SBATCH -t 60\n[ -d out ] && MORE='--resume_from_checkpoint out'\npython {TRAINER} $MORE",
        f"python {TRAINER}\nsbatch $0",
        f"echo =====\npython {TRAINER} --num_workers 8 --dataloader_num_workers 2",
        "#SBATCH -t 60\npython convert.py --input a",
    ],
)
def test_sound_scripts_have_no_faults(read, body):
    assert problems(read(body)) == []


def test_a_command_line_in_exported_variables_for_a_task_that_trainnb_lacks(read):
    imported = read(
        """#SBATCH --nodes=4 --ntasks-per-node=1 --gres=gpu:8 --cpus-per-task=64 --hint=nomultithread
STAGE=1 GLOBAL=512
cat <<-END > ds.$SLURM_JOBID.json
	{"train_batch_size": $GLOBAL, "zero_optimization": {"stage": $STAGE}, "bf16": {"enabled": true}}
	END
export LAUNCHER="python -u -m torch.distributed.run --nproc_per_node 8 --nnodes $SLURM_NNODES"
export CMD="`pwd`/pretrain_t5.py --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --lr 6e-5 \\
  --micro-batch-size 2 --global-batch-size $GLOBAL --train-samples 51_200 \\
  --deepspeed --deepspeed_config ds.$SLURM_JOBID.json"
clear; srun --jobid $SLURM_JOBID bash -c '$LAUNCHER --node_rank $SLURM_PROCID $CMD'"""
    )
    assert list(imported.plan.values()) == [4, 8, 512, 2, 32, 1, "bf16", 6e-5, 100]
    assert (imported.job, imported.profile.env, imported.profile.cpus_per_node, problems(imported)) == (
        None,
        {},
        64,
        [],
    )
    assert imported.profile.sbatch_options == {"gres": "gpu:8", "hint": "nomultithread"}
    assert list(imported.save("job.yaml")) == ["profile"]


def test_without_a_header_srun_describes_the_site(read):
    site = read(f"srun -l -p gpu --gpus-per-node 2 --ntasks-per-node 2 --mpi=pmix python {TRAINER}").profile
    assert (site.partition, site.gpus_per_node, site.sbatch_options) == ("gpu", "2", {})
    assert site.srun_options == {"mpi": "pmix"}


@pytest.mark.parametrize("strategy, stage", [("", 2), ("--strategy deepspeed_stage_3", 2), ("--strategy ddp", None)])
def test_lightning_finds_its_json_through_a_variable(read, strategy, stage):
    body = f"PL_DEEPSPEED_CONFIG_PATH=ds.json python a.py --gpus 8 --max_epochs 1 --model_parallel_size 4 {strategy}"
    plan = read(f"{body} --batch_size 3", {"ds.json": {"zero_optimization": {"stage": 2}}}).plan
    assert (plan["zero_stage"], plan["global_batch_size"]) == (stage, 6)


@pytest.mark.parametrize(
    "body, expected",
    [
        ("python b.py --train_batch_size=64 --gradient_accumulation_steps=8 --max_predictions_per_seq=9", (64, "fp32")),
        (f"python {TRAINER} $(cat flags.txt)", (8, None)),
        ("python run_glue.py --do_train --model_name_or_path m $(cat flags.txt)", (None, None)),
        (f"accelerate launch --config_file absent.yaml --num_processes 2 {TRAINER}", (None, None)),
        (f"accelerate launch --multi_gpu --gpu_ids 0,1 {TRAINER}", (16, "fp32")),
        ("python train.py --config a.yaml --batch_size 8", (None, None)),
        ("python train.py --batch-size 8 --amp --grad_accum 4", (None, None)),
        ("python train.py fit --data.batch_size 8 --trainer.devices 2 --trainer.max_epochs 1", (16, "fp32")),
        ("echo nothing", (None, None)),
    ],
)
def test_a_plan_states_only_what_is_known(read, body, expected):
    plan = read(body).plan
    assert (plan["global_batch_size"], plan["precision"]) == expected


def test_paths_start_where_the_script_changed_to(read):
    job = read(f"cd /work\npython {TRAINER} --model_name_or_path a/bert --train_file data/train.csv --output_dir o").job
    assert (job.data, job.model, job.run_dir) == ("/work/data", "a/bert", "/work/o")


def test_a_loop_on_one_line_is_shell_without_a_shebang(read):
    script = f"for rate in 1e-5 2e-5; do python {TRAINER} --learning_rate $rate; done"
    assert read("", {"train.sh": script}).plan["learning_rate"] == 1e-5


def test_supplied_variables_and_arguments(read):
    body = 'torchrun --nproc_per_node ${GPUS:-1} run_glue.py --lr $1 --batch_size "${2:-4}" --epochs 1 "${@:3}"'
    bare = read(body)
    assert (bare.plan["learning_rate"], [(item.line, item.text) for item in bare.unread]) == (None, [(2, "$1")])
    given = read(body, variables={"GPUS": 2, "GPU": 3}, arguments=["1e-3", 8, "--bf16"])
    assert [given.plan[key] for key in ("learning_rate", "global_batch_size", "precision")] == [1e-3, 16, "bf16"]
    assert problems(given) == ["warning: GPU was supplied, but the script never reads it."]


def test_a_second_script_and_the_files_of_accelerate_are_followed(read):
    files = {
        "scripts/node.sh": f'#!/bin/sh\nexport NCCL_DEBUG=INFO\naccelerate launch --config_file a.yaml {TRAINER} "$@"',
        "a.yaml": "num_processes: 4\ndeepspeed_config:\n  deepspeed_config_file: /far/ds.json",
        "ds.json": {"zero_optimization": {"stage": 2, "cpu_offload": True}, "bf16": {"enabled": "auto"}},
    }
    imported = read("bash $(dirname $0)/scripts/node.sh --bf16 --odd 1", files)
    assert [imported.plan[key] for key in ("global_batch_size", "zero_stage", "precision")] == [32, 2, "bf16"]
    assert imported.job.deepspeed.offload_optimizer and imported.profile.env == {"NCCL_DEBUG": "INFO"}
    assert any(
        item.message.startswith("ds.json, line 4: zero_optimization.cpu_offload is an old")
        for item in imported.findings
    )
    assert (2, "--odd") in [(item.line, item.text) for item in imported.unread]


def test_mindspeed_model_and_data_files(read):
    data = {"dataset_type": "audio", "basic_parameters": {"dataset_name_or_path": "/speech"}}
    data["preprocess_parameters"] = {"processor_name_or_path": "openai/whisper-tiny", "language": "Czech"}
    files = {
        "data.json": {"dataset_param": data},
        "model.json": {"ckpt_path": "w.pt", "model_type": "whisper", "d_model": 384},
    }
    job = read(
        "torchrun pretrain_whisper.py --train-iters 5 --num-layers 9 --mm-data data.json --mm-model model.json", files
    ).job
    assert (job.data, job.model, job.task.language) == ("/speech", "openai/whisper-tiny", "Czech")
    assert job.architecture == {"model_type": "whisper", "d_model": 384}


def test_two_phases_one_after_the_other(read):
    imported = read(
        """COMMON="torchrun --nproc_per_node=8 run_pretraining.py --config_file bert.json --fp16"
$COMMON --train_batch_size 64 --gradient_accumulation_steps 4 --max_predictions_per_seq 20 --bert_model b --max_steps 70
$COMMON --train_batch_size 32 --gradient_accumulation_steps 8 --max_predictions_per_seq 80 --phase2 --max_steps 15""",
        {"bert.json": {"hidden_size": 64}},
    )
    assert [(one["global_batch_size"], one["micro_batch_size"]) for one in imported.plan["phases"]] == [
        (512, 16),
        (256, 4),
    ]
    assert (imported.job.architecture, imported.job.later_phases[0]["max_steps"]) == ({"hidden_size": 64}, 15)


def test_secrets_are_not_copied(read):
    token = "hf_" + "s3cret" * 5
    imported = read(
        f"""#SBATCH --export=ALL,WANDB_API_KEY=s3cret
export HF_TOKEN=s3cret OTHER=${{API_KEY:-s3cret}} COPY=$HF_TOKEN HUB={token}
export https_proxy=http://me:s3cret@proxy:3128 WANDB={"5ec7e7ab" * 5}
DB_PASSWORD=s3cret; UNUSED={token}; K1={"s3cret" * 6}; LINE="--token s3cret"
wandb login s3cret
source login.sh --token s3cret
X=$(curl -H "Authorization: Bearer s3cret")
echo '{{"zero_optimization": {{"stage": 1}}, "comet": {{"api_key": "s3cret"}}}}' > ds.json
srun --export=MY_TOKEN=s3cret apptainer exec --env HF_TOKEN=s3cret i.sif python {TRAINER} --hub_token s3cret \\
  --deepspeed ds.json --run_name $HF_TOKEN --dataset_name https://me:s3cret@host/data --password=s3cret"""
    )
    written = "".join(path.read_text() for path in imported.save("job.yaml").values())
    shown = written + json.dumps(imported.as_dict()) + repr(imported)
    assert "s3cret" not in shown and "5ec7e7ab" not in shown
    assert imported.plan["zero_stage"] == 1 and "HF_TOKEN" in [finding.field for finding in imported.findings]


@pytest.mark.parametrize(
    "encoding, ending, final",
    [("utf-8", "\r\n", True), ("utf-8-sig", "\n", False), ("gbk", "\n", True), ("utf-16", "\r\n", False)],
)
def test_the_way_a_script_is_saved_does_not_matter(read, encoding, ending, final):
    plain = read(
        f"#SBATCH -N 2 # 两个节点\n# 训练参数如下\nA=1\ncat <<E > d.json\n{{}}\nE\nsrun python {TRAINER} \\\n --bf16"
    )
    text = Path("train.sh").read_text("utf-8")
    Path("train.sh").write_bytes((text if final else text[:-1]).replace("\n", ending).encode(encoding))
    assert trainnb.import_script("train.sh") == plain and plain.plan["precision"] == "bf16"


def test_damaged_scripts_are_read_or_refused_but_never_crash(read):
    rng = random.Random(0)
    whole = f"""#SBATCH -N 2 --gres=gpu:2 -t 5
declare -A K=([a]=1); L=(1 "2 3"); export P=${{P:-x}}:$((K[a] + ${{#L[@]}}))
for i in {{1..2}}; do case $i in 1) f() {{ echo "${{L[@]:1}}"; }};; esac; done
if [[ -z $A ]]; then cat <<E > ds.json
{{"train_batch_size": 32, "fp16": {{"enabled": true}}}}
E
fi
srun -l bash -c "torchrun --nnodes=2 --nproc_per_node 2 {TRAINER} --deepspeed ds.json" | tee log"""
    outcomes = set()
    for _ in range(120):
        at = rng.randrange(len(whole))
        try:
            read(whole[:at] + rng.choice(["", *"\"'`$(){}[]<>|&;#=\\\n -0"]) + whole[at + rng.choice([0, 1, 9]) :])
            outcomes.add("read")
        except trainnb.TrainnbError as error:
            outcomes.add("refused" if "line" in str(error) else str(error))
    assert outcomes == {"read", "refused"}


def test_the_command_writes_a_job_that_trains(read, headlines, tiny_bert):
    read(
        """#SBATCH --partition=gpu --gres=gpu:2
module load cuda
torchrun --nproc_per_node 2 run_glue.py --model_name_or_path /far/bert --train_file /far/train.json --bf16 \\
  --per_device_train_batch_size $BATCH \\
  --learning_rate $1 --max_steps 3 --logging_steps 1 --lr_scheduler_type constant"""
    )
    result = command("trainnb", "import", "train.sh", "2e-3", "-v", "BATCH=4", "-o", "job.yaml", "--json")
    assert (result.returncode, list(json.loads(result.stdout))) == (0, ["plan", "findings", "unread", "written"])
    assert load_profile("job.site.yaml").setup == ("module load cuda",)
    job = trainnb.change(trainnb.load_job("job.yaml"), data=headlines, model=tiny_bert, processes=1, device="cpu")
    run = trainnb.train(job)
    lines = [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]
    assert [(line["samples"], line["learning_rate"]) for line in lines if "loss" in line] == [(8, 2e-3)] * 3
