"""Real DeepSpeed files become jobs that DeepSpeed itself accepts, or name what trainnb lacks."""

import json

import pytest

from trainnb.common.errors import TrainnbError
from trainnb.config.changes import change
from trainnb.config.deepspeed.export import deepspeed_config
from trainnb.config.deepspeed.read import read_deepspeed
from trainnb.config.plan import Layout, make_plan
from trainnb.config.presets import preset
from trainnb.config.schedules import learning_rate

REFUSED = {
    "axolotl_zero1_torch_compile": "torch.compile",
    "bert_base_autotuning": "autotuning",
    "bert_squad_onebit_adam": "OnebitAdam",
    "bing_bert_lamb_seq128": "sparse attention",
    "llamafactory_z2_autotp": "tensor parallelism",
    "nvme_param_offload_aio": "NVMe offload",
}


def imported(source, **options):
    changes, findings = read_deepspeed(source, **options)
    return change(preset("tnews"), changes), findings


def messages(findings, level):
    return " ".join(finding.message for finding in findings if finding.level == level)


def generated(job):
    return deepspeed_config(job, make_plan(job, Layout()), 768)


def test_each_real_file_is_taken_or_names_its_feature(shared):
    runtime = pytest.importorskip("deepspeed.runtime.config")
    paths = sorted((shared / "data/ds_configs").glob("*.json"))
    assert len(paths) == 18
    for path in paths:
        job, findings = imported(path)
        if path.stem in REFUSED:
            assert REFUSED[path.stem] in messages(findings, "error")
            continue
        assert not messages(findings, "error"), path.name
        original, config = json.loads(path.read_text()), generated(job)
        assert '"auto"' not in json.dumps(config)
        accepted, zero = runtime.DeepSpeedConfig(config), original.get("zero_optimization", {})
        assert accepted.zero_optimization_stage == zero.get("stage", 0), path.name
        offloads = zero.get("cpu_offload") or zero.get("offload_optimizer", {}).get("device") == "cpu"
        assert (accepted.zero_config.offload_optimizer is not None) == offloads, path.name
        for key in ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping", "steps_per_print"):
            if original.get(key, "auto") != "auto":
                assert getattr(accepted, key) == original[key], (path.name, key)


@pytest.mark.parametrize(
    ("kind", "parameters", "lag"),
    [
        ("WarmupLR", {"warmup_min_lr": 1e-5, "warmup_max_lr": 1e-3}, 1),
        ("WarmupLR", {"warmup_type": "linear"}, 0),
        ("WarmupDecayLR", {"warmup_type": "linear", "warmup_min_lr": 1e-4, "total_num_steps": 40}, 0),
        ("WarmupCosineLR", {"warmup_min_ratio": 0.2, "cos_min_ratio": 0.1, "total_num_steps": 40}, 1),
    ],
)
def test_schedules_follow_deepspeeds_own(kind, parameters, lag):
    """DeepSpeed counts some of its curves from 0 and some from 1, hence `lag`."""
    schedules = pytest.importorskip("deepspeed.runtime.lr_schedules")
    import torch

    parameters = {**parameters, "warmup_num_steps": 10}
    optimizer = {"type": "AdamW", "params": {"lr": 1e-3}}
    job, _ = imported({"optimizer": optimizer, "scheduler": {"type": kind, "params": parameters}})
    theirs = getattr(schedules, kind)(torch.optim.SGD([torch.zeros(1)], lr=1e-3), **parameters)
    for step in range(1, 41):
        theirs.step(step - lag)
        assert learning_rate(job, step, 40) == pytest.approx(theirs.get_last_lr()[0])


def test_auto_keeps_the_jobs_values_and_other_keys_pass_through():
    source = {"train_batch_size": "auto", "bf16": {"enabled": "auto"}, "comms_logger": {"enabled": True}}
    source["zero_optimization"] = {"stage": 3, "reduce_bucket_size": "auto", "prefetch_bucket_size": 1e6}
    job = change(preset("tnews", global_batch_size=48, precision="bf16"), read_deepspeed(source)[0])
    config = generated(job)
    assert (config["train_batch_size"], config["bf16"], config["comms_logger"]) == (48, *[{"enabled": True}] * 2)
    zero = config["zero_optimization"]
    assert (zero["reduce_bucket_size"], zero["stage3_prefetch_bucket_size"]) == (768 * 768, 1_000_000)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [((64, None, None), (64, None)), ((64, None, 2), (64, 8)), ((None, 8, 2), (64, 8)), (("auto", 4, "auto"), (32, 4))],
)
def test_batch_sizes_on_four_workers(sizes, expected):
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    job, findings = imported(dict(zip(keys, sizes, strict=True)), workers=4)
    assert ((job.global_batch_size, job.micro_batch_size), findings) == (expected, [])


ADAM = {"type": "Adam", "params": {"lr": 1e-4}}


@pytest.mark.parametrize(
    ("source", "level", "message"),
    [
        ({"train_batch_size": 30, "train_micro_batch_size_per_gpu": 4}, "error", "30 cannot be made of"),
        ({"train_batch_size": "many"}, "error", "train_batch_size: "),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "error", "both enabled"),
        ({"fp16": True}, "error", "should be a JSON object"),
        ({"zero_optimization": {"stage": 4}}, "error", "zero_optimization.stage: "),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, "warning", "needs stage 3"),
        ({"scheduler": {"type": "OneCycle"}}, "error", "'OneCycle'"),
        ({"optimizer": {**ADAM, "params": {"adam_w_mode": False, "weight_decay": 0.1}}}, "error", "adam_w_mode"),
        ({"optimizer": ADAM, "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1}}}, "warning", "wins"),
        ({"optimizer": ADAM, "gradient_cliping": 1}, "warning", "Did you mean gradient_clipping?"),
        ({"optimizer": ADAM, "pipeline": {"stages": 2}}, "error", "pipeline parallelism"),
        ({"model_type": "bert"}, "error", "not a DeepSpeed configuration"),
    ],
)
def test_findings(source, level, message):
    assert message in messages(imported(source)[1], level)


def test_a_file_as_people_edit_it(tmp_path):
    path = tmp_path / "ds.json"
    path.write_text('{\r\n"train_batch_size": 8, // small\r\n"gradient_clipping": 0,\r\n}', encoding="utf-16")
    job, _ = imported(path)
    assert (job.global_batch_size, job.optimizer.max_grad_norm) == (8, None)
    path.write_text('{\n"train_batch_size": $BATCH}')
    with pytest.raises(TrainnbError, match="ds.json, line 2"):
        read_deepspeed(path)
