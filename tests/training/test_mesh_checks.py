"""What `check` says of a mesh before the queue."""

import pytest
import yaml
from transformers import AutoConfig

import trainnb
from trainnb.checks import parallel
from trainnb.tasks.causal_lm.families import FAMILIES, WITHOUT_TENSOR_PLAN
from trainnb.tasks.causal_lm.model.forward import _STYLES


def check(preset="gpt-tiny", processes=4, more=None, **sizes):
    overrides = {f"parallel.{kind}": size for kind, size in sizes.items()} | (more or {})
    return trainnb.check(trainnb.preset(preset, overrides=overrides, processes=processes, device="cpu"))


GPT2 = {"architecture": {"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 16, "vocab_size": 300}}
UNSAID = {"architecture": {"model_type": "gpt2", "n_head": 2, "n_embd": 16, "vocab_size": 300}}
HEAD = {"lora": {"rank": 2, "targets": ["q_proj", "lm_head"]}}


@pytest.mark.parametrize(
    ("arguments", "field", "words"),
    [
        (dict(processes=3, tensor=2), "parallel.tensor", "multiply to one of 1, 3"),
        (dict(tensor=4), "parallel.tensor", "2 key-value heads. These sizes would work: 1, 2."),
        (dict(tensor=2, context=2), "parallel.context", "1 key-value heads of each worker in a tensor group"),
        (dict(pipeline=4), "parallel.pipeline", "2 layers. These sizes would work: 1, 2."),
        (dict(processes=5, pipeline=5, more=UNSAID), "parallel.pipeline", "12 layers"),
        (dict(fsdp=3), "parallel.fsdp", "one of 1, 2, 4"),
        (dict(fsdp=True, more={"zero_stage": 2}), "zero_stage", "Set zero_stage to off"),
        (dict(fsdp=True, more={"compile": True}), "compile", "Set compile to false"),
        (dict(tensor=2, more={"fast_path": False}), "fast_path", "set fast_path to true"),
        (dict(tensor=2, more=GPT2), "parallel.tensor", "no plan for splitting this gpt2"),
        (dict(preset="bert-tiny", pipeline=2), "parallel.pipeline", "the task pretrain"),
        (dict(tensor=2, more={"global_batch_size": 1}), "global_batch_size", "2 replicas of 2 workers"),
    ],
)
def test_what_cannot_work_is_refused_with_what_would(arguments, field, words):
    assert [(error.field, words in error.message) for error in check(**arguments).errors] == [(field, True)]


def test_an_adapter_on_a_split_head_is_refused():
    assert "lora.targets" in [error.field for error in check(tensor=2, more=HEAD).errors]
    assert "lora.targets" not in [error.field for error in check(fsdp=True, more=HEAD).errors]


@pytest.mark.slow
def test_a_tensor_group_is_forecast_to_hold_its_experts_whole():
    sizes = {"num_hidden_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    mixtral = {"model_type": "mixtral", "intermediate_size": 4096, "num_local_experts": 4, **sizes}
    experts = 2 * 4 * 3 * 16 * 4096
    assert check(processes=2, tensor=2, more={"architecture": mixtral}).memory.need.host.weights > 4 * experts


def test_the_planner_leaves_a_row_to_each_replica_in_every_phase():
    checked = check(more={"later_phases": [{"global_batch_size": 2}]})
    followed = [trainnb.check(trainnb.change(checked.job, option.settings)).errors for option in checked.layouts]
    assert followed and not any(followed)


def test_an_old_torch_is_refused(monkeypatch):
    monkeypatch.setattr(parallel, "installed_version", lambda name: "2.6.0")
    assert "needs torch 2.11" in check(fsdp=True).errors[0].message


def test_the_plan_divides_the_batch_among_replicas():
    checked = check(processes=8, tensor=2, pipeline=2, fsdp="true", more={"micro_batch_size": 2})
    plan = checked.as_dict()["plan"]
    assert plan["parallel"] == {"data": 2, "tensor": 2, "pipeline": 2, "context": 1, "fsdp": 2}
    assert (plan["accumulation_steps"], plan["parameters"], checked.errors) == (4, 656_000, [])
    assert "data 2 x tensor 2 x pipeline 2, sharded over 2" in repr(checked)


def test_a_mesh_does_not_make_another_run():
    assert check(tensor=2, fsdp=2).run_dir.path == check(processes=1).run_dir.path


@pytest.mark.parametrize("family", FAMILIES)
def test_the_families_with_a_tensor_plan_are_those_of_transformers(family):
    styles = set((AutoConfig.for_model(family).base_model_tp_plan or {}).values())
    assert (family not in WITHOUT_TENSOR_PLAN) == (bool(styles) and styles <= _STYLES.keys())


@pytest.mark.slow
def test_a_large_model_is_planned_for_256_gpus_offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    site = {"scheduler": "slurm", "partition": "gpu", "gpus_per_node": 8, "device_memory": "80G", "memory": "1000G"}
    (tmp_path / "site.yaml").write_text(yaml.safe_dump(site))
    job = trainnb.preset("qwen3-8b-sft", nodes=32, cluster=tmp_path / "site.yaml")
    checked = trainnb.check(job)
    assert checked.plan.parameters == 8_190_735_360
    best = checked.layouts[0]
    assert (best.settings["parallel.tensor"], best.settings["parallel.fsdp"]) == (2, True), "128 rows for 256 workers"
    assert checked.dry_run.fits and checked.dry_run.memory_bytes == pytest.approx(best.memory_bytes, rel=0.2)
    assert checked.dry_run.sent_bytes == pytest.approx(best.sent_bytes, rel=0.2)
    followed = trainnb.check(trainnb.change(job, best.settings))
    assert followed.errors == [] and followed.memory.device_bytes == best.memory_bytes < 80 * 2**30
