"""What the importer says of programs, wrappers and files that it does not know. The scripts are model-written."""

import json
from pathlib import Path

import pytest

import trainnb

TRAINER = "--per_device_train_batch_size 4 --num_train_epochs 2"
ENCODER = f"--base_encoder_model me/ebranchformer_enc {TRAINER}"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(body, **options):
        Path("train.sh").write_text(f"{body}\n")
        return trainnb.import_script("train.sh", **options)

    return read


def warned(imported):
    return [finding.field for finding in imported.findings if finding.level != "note"]


def sizes(imported):
    return [imported.plan[key] for key in ("global_batch_size", "micro_batch_size", "accumulation_steps", "precision")]


@pytest.mark.parametrize(
    "command, weight, decoding, warnings",
    [
        (f"train_ctc_asr.py {ENCODER} --learning_rate 1e-3", 1, 1, []),
        (f"src/train_ctc_asr.py {ENCODER} --ctc_weight 0.3", 1, 1, []),
        (f"finetune_ctc.py {ENCODER}", 1, 1, []),
        (f"train.py {ENCODER} --ctc_weight 1.0", 1, 1, []),
        (f"train_enc_dec_asr.py {ENCODER} --ctc_weight 0.2", 0.2, 0, []),
        (f"train_ctc_attention.py {ENCODER}", 0.3, 0, ["task.ctc_weight"]),
        (f"train.py {ENCODER}", 0.3, 0, ["task.ctc_weight"]),
    ],
)
def test_the_share_of_ctc_is_read_or_asked_for(read, command, weight, decoding, warnings):
    imported = read(f"python {command}")
    assert (imported.job.task.ctc_weight, imported.job.task.decoding.ctc_weight) == (weight, decoding)
    assert warned(imported) == warnings


@pytest.mark.parametrize(
    "command, expected",
    [
        ("mine.py --max_steps=10 --train_batch_size=3 --width=64", [None, 3, None, None]),
        ("mine.py --batch_size 3 --gradient_accumulation_steps 2 --bf16", [12, 3, 2, "bf16"]),
        ("mine.py --global_batch_size 16 --micro_batch_size 2", [16, 2, 4, None]),
        ("mine.py --global_batch_size 16 --lr 1", [16, None, None, None]),
        ("mine.py --train_batch_size 128 --micro_train_batch_size 2 --save_steps 1 --logging_steps 1", [None] * 4),
        ("mine.py --do_train --num_train_epochs 1 --train_batch_size 32", [None, 32, None, None]),
        (f"mine.py {TRAINER} --zero_stage 2", [None, 4, None, None]),
        (f"run_glue_no_trainer.py {TRAINER}", [None, 4, None, None]),
        ("""mine.py --lr 1 --ds_config '{"train_micro_batch_size_per_gpu": 4}'""", [8, 4, 1, None]),
        (f"mine.py {TRAINER}", [8, 4, 1, "fp32"]),
        (f"mine.py {TRAINER} --recipe big.yaml", [None, 4, None, None]),
        (f"mine.py {TRAINER} --config $1", [None, 4, None, None]),
        ("run_glue.py --max_steps 5", [16, 8, 1, "fp32"]),
    ],
)
def test_only_a_recognised_program_has_defaults(read, command, expected):
    assert sizes(read(f"torchrun --nproc_per_node=2 {command}")) == expected


def test_borrowed_names_do_not_bring_the_trainers_rate(read):
    assert read("python mine.py --report_to wandb --num_train_epochs 1 --batch_size 2").plan["learning_rate"] is None


@pytest.mark.parametrize(
    "body, processes",
    [
        ("CUDA_VISIBLE_DEVICES=0,1,2,3 python mine.py --lr 1", None),
        ("python mine.py --lr 1 --multiprocessing-distributed", None),
        ("CUDA_VISIBLE_DEVICES=3 python mine.py --lr 1", 1),
    ],
)
def test_an_unknown_program_may_start_its_own_workers(read, body, processes):
    imported = read(body)
    assert (imported.plan["processes"], warned(imported)) == (processes, [])


@pytest.mark.parametrize(
    "body", [f"NNODES=2 tuner sft {TRAINER}", "bash train_bert.sh 4 8 --lr 1", "python mine.py --lr 1 --world-size 2"]
)
def test_an_unknown_program_may_span_nodes(read, body):
    assert read(f"#!/bin/sh\n{body}").plan["nodes"] is None


def test_a_deepspeed_configuration_that_is_made_in_code_is_unknown(read):
    imported = read(f"deepspeed --num_gpus 2 main.py {TRAINER} --deepspeed")
    assert (imported.plan["precision"], imported.job) == (None, None)
    imported = read(f"deepspeed --num_gpus 2 run_glue.py {TRAINER} --deepspeed")
    assert imported.plan["zero_stage"] is None and "zero_stage" in [finding.field for finding in imported.findings]


@pytest.mark.parametrize("wrapper", ["srun /opt/enter.sh", "srun bash in_image.sh", "srun ./submit --queue long"])
def test_a_command_in_one_argument_of_an_absent_wrapper_is_unknown(read, wrapper):
    command = f"python run_glue.py {TRAINER} --bf16 --gradient_accumulation_steps 4"
    assert sizes(read(f'{wrapper} "{command}"')) == [None] * 4


@pytest.mark.parametrize("wrapper", ["srun /opt/enter.sh", "srun apptainer exec i.sif $ROOT/go.sh", "tools/on_gpu 2"])
def test_a_program_that_an_absent_wrapper_is_given(read, wrapper):
    flags = "--from_pretrained /models/small --per_device_train_batch_size 4 --max_duration_in_seconds 12"
    imported = read(f"#!/bin/sh\n{wrapper} train_ctc_asr.py {flags}")
    job = imported.job
    assert (job.task.kind, job.model, job.task.max_seconds, job.task.ctc_weight) == ("asr", "/models/small", 12, 1)
    assert imported.plan["processes"] is None and any("wrapper" in item.reason for item in imported.unread)


def test_a_file_that_is_only_copied_is_not_the_program(read):
    assert read("#!/bin/sh\ncp run_glue.py backup/").job is None


@pytest.mark.parametrize("source", ["source $1", '. "${2}"', "source conf/$1.sh", 'eval "$(cat $1)"'])
def test_a_file_that_is_named_by_an_argument(read, source):
    imported = read(f"ROOT=/corpora\n{source}\nROOT=/other\nLATE=1\nexport OUT=/a/$1\npython mine.py --data_dir $WHERE")
    assert imported.profile.setup == () and warned(imported) == ["LATE"]
    assert 2 in [item.line for item in imported.unread]


def test_an_unread_file_may_set_flags(read):
    assert sizes(read(f"source settings.sh\npython mine.py {TRAINER} $MORE")) == [None, 4, None, None]
    assert sizes(read(f"source venv/bin/activate\npython mine.py {TRAINER} $MORE")) == [4, 4, 1, "fp32"]


BERT = "run_pretraining.py --bert_model b --max_predictions_per_seq 20"


@pytest.mark.parametrize(
    "command, field",
    [
        (f"{BERT} --optimizer=lans", "optimizer.name"),
        (f"{BERT} --use_lans", "optimizer.name"),
        (f"run_glue.py {TRAINER} --optim adafactor", "optimizer.name"),
        (f"run_glue.py {TRAINER} --adafactor", "optimizer.name"),
        (f"run_glue.py {TRAINER} --optim $1", "optimizer.name"),
        ("mine.py --opt sgd --lr 0.1", "optimizer.name"),
        (f"run_glue.py {TRAINER} --lr_scheduler_type cosine_with_restarts", "schedule.decay"),
        (f"run_glue.py {TRAINER} --deepspeed '{json.dumps({'optimizer': {'type': 'OneBitAdam'}})}'", "optimizer.type"),
    ],
)
def test_an_optimizer_that_trainnb_lacks_is_a_warning(read, command, field):
    assert warned(read(f"python {command}")) == [field]
