"""Model-written scripts that train causal language models, in the manner of each program."""

import pytest
from causal_fixtures import make_chats, make_tiny_lm, write_rows
from test_import_scripts import problems, read  # noqa: F401

import trainnb

# ruff: noqa: F811
MODEL = "--model_name_or_path Qwen/Qwen3-0.6B"
SFT = f"trl sft {MODEL} --dataset_name trl-lib/Capybara --assistant_only_loss --per_device_train_batch_size 2"


def warned(imported, words):
    return any(words in problem for problem in problems(imported))


def test_run_clm(read):
    job = read(
        "torchrun --nproc_per_node 2 run_clm.py --model_name_or_path openai-community/gpt2 --dataset_name wikitext "
        "--dataset_config_name wikitext-2-raw-v1 --block_size 512 --per_device_train_batch_size 4 --do_train"
    ).job
    assert (job.task.kind, job.model, job.data) == ("causal_lm", "openai-community/gpt2", "wikitext:wikitext-2-raw-v1")
    assert (job.task.max_length, job.global_batch_size, job.learning_rate, job.lora.rank) == (512, 8, 5e-5, None)


def test_an_alpaca_script_with_lora(read):
    imported = read(
        "deepspeed --num_gpus 4 train_lora.py --model_name_or_path meta-llama/Llama-2-7b-hf --data_path alpaca.json "
        "--model_max_length 2048 --per_device_train_batch_size 2 --lora_r 8 --lora_alpha 16 --lora_dropout 0.05 "
        "--lora_target_modules q_proj v_proj --bf16 True --gradient_checkpointing True --q_lora True"
    )
    job = imported.job
    assert (job.lora.rank, job.lora.alpha, job.lora.dropout, job.lora.targets) == (8, 16, 0.05, ("q_proj", "v_proj"))
    assert (job.task.max_length, job.precision, job.activation_checkpointing) == (2048, "bf16", True)
    assert job.data.endswith("alpaca.json") and warned(imported, "quantised") and warned(imported, "chat template")


def test_trl_with_lora(read):
    flags = "--use_peft --lora_r 32 --lora_alpha 16 --lora_target_modules all-linear --lora_modules_to_save lm_head"
    job = read(f"{SFT} --num_processes 4 {flags}").job
    assert (job.model, job.data, job.global_batch_size) == ("Qwen/Qwen3-0.6B", "trl-lib/Capybara", 8)
    assert (job.lora.rank, job.lora.alpha, job.lora.targets, job.lora.modules_to_save) == (32, 16, None, ("lm_head",))
    assert (job.learning_rate, job.task.max_length) == (2e-5, 1024), "TRL's defaults"


def test_trl_reads_its_file_and_flags_win(read):
    settings = "model_name_or_path: Qwen/Qwen3-0.6B\ndataset_name: a/b\nlearning_rate: 1.0e-4\nmax_length: 256\n"
    job = read("trl sft --config sft.yaml --num_processes 1 --learning_rate 3e-4", {"sft.yaml": settings}).job
    assert (job.data, job.learning_rate, job.task.max_length) == ("a/b", 3e-4, 256)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--packing", "each row of the script's batch holds several examples"),
        ("--use_peft --load_in_4bit", "quantised"),
        ("--use_peft --use_dora", "DoRA"),
        ("--lora_r 8", "nothing turns it on"),
        ("--neftune_noise_alpha 5", "NEFTune"),
        ("--assistant_only_loss false", "the prompts too"),
    ],
)
def test_what_is_not_carried_over_is_a_warning(read, flags, words):
    assert warned(read(f"{SFT} {flags}"), words) and not warned(read(SFT), words)


@pytest.mark.parametrize(
    "command",
    [
        f"trl dpo {MODEL} --dataset_name a/b",
        f"llamafactory-cli train --stage dpo --do_train {MODEL} --dataset a --template qwen --finetuning_type lora",
    ],
)
def test_preference_training_gives_no_job(read, command):
    imported = read(command)
    assert imported.job is None and "preferences" in " ".join(finding.message for finding in imported.findings)


def test_megatron_gpt(read):
    sizes = "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32"
    base = f"python pretrain_gpt.py {sizes} --micro-batch-size 2 --global-batch-size 8 --train-iters 9"
    imported = read(f"{base} --data-path 0.7 web_text_document 0.3 books_text_document")
    job = imported.job
    assert [job.architecture[key] for key in ("model_type", "n_layer", "n_embd")] == ["gpt2", 2, 64]
    assert [source["weight"] for source in job.task.sources] == [0.7, 0.3] and warned(imported, ".bin and .idx")
    assert (job.task.max_length, job.global_batch_size, job.max_steps) == (32, 8, 9)
    assert warned(read(f"{base} --load base --save new"), "cannot load") and not warned(imported, "cannot load")
    modern = (
        "--swiglu --normalization RMSNorm --position-embedding-type rope --group-query-attention --num-query-groups 2"
    )
    architecture = read(f"{base} {modern} --disable-bias-linear").job.architecture
    assert (architecture["model_type"], architecture["num_key_value_heads"]) == ("llama", 2)


FACTORY = """model_name_or_path: {model}
stage: sft
do_train: true
finetuning_type: lora
lora_rank: 4
lora_target: all
dataset: talks,pairs
template: chatml
cutoff_len: 96
val_size: 0.2
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
learning_rate: 1.0e-3
max_steps: 2
"""


@pytest.mark.slow
def test_a_llama_factory_job_trains_as_it_is_imported(read, tmp_path):
    speakers, chats = {"user": "human", "assistant": "gpt", "system": "system"}, make_chats(10)
    talks = [{"conversations": [{"from": speakers[m["role"]], "value": m["content"]} for m in one]} for one in chats]
    write_rows(tmp_path / "data/talks.jsonl", talks)
    write_rows(tmp_path / "data/pairs.jsonl", [{"q": f"tide {n}", "a": "gull"} for n in range(10)])
    info = {
        "talks": {"file_name": "talks.jsonl", "formatting": "sharegpt"},
        "pairs": {"file_name": "pairs.jsonl", "columns": {"prompt": "q", "response": "a"}},
    }
    files = {"lora.yaml": FACTORY.format(model=make_tiny_lm(tmp_path / "model")), "data/dataset_info.json": info}
    imported = read("CUDA_VISIBLE_DEVICES=0 llamafactory-cli train lora.yaml", files)
    imported.save("job.yaml")
    job = trainnb.change(trainnb.load_job("job.yaml"), run_dir="run", device="cpu")
    assert (job.lora.rank, job.lora.effective_alpha, job.global_batch_size, job.task.max_length) == (4, 8, 4, 96)
    run = trainnb.train(job)
    assert (run.summary["steps"], run.summary["eval"]["examples"]) == (2, 4)
    assert (run.path / "adapter/adapter_config.json").exists()
