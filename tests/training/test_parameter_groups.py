"""Rates and decay by name pattern and by layer, and the range test."""

import pytest
import torch
from helpers import assert_same_training, slow, weights

import trainnb

GROUPED = {
    "optimizer.layer_decay": 0.5,
    "optimizer.rate_factors": {"classifier": 4, "classifier.bias": 0},
    "optimizer.weight_decays": {"word_embeddings": 0, "LayerNorm.weight": 3},
    "optimizer.weight_decay": 1,
    "checkpoints.monitor": None,
}


@pytest.fixture(scope="module")
def grouped(tiny_job, tmp_path_factory):
    return trainnb.train(tiny_job(tmp_path_factory.mktemp("grouped") / "run", GROUPED))


def test_the_update_is_that_of_torch_with_such_groups(tiny_job, tmp_path):
    job = tiny_job(tmp_path / "run", GROUPED | {"optimizer.max_grad_norm": None}, max_steps=1)
    update, groups = trainnb.replay(job, 1), []
    factors = {"embeddings": 1 / 8, "layer.0": 1 / 4, "layer.1": 1 / 2, "classifier.weight": 4, "classifier.bias": 0}
    for name, parameter in update.model.named_parameters():
        factor = next((factor for part, factor in factors.items() if part in name), 1)
        decay = 3 if "LayerNorm.weight" in name else 0 if "word_" in name or "bias" in name else 1
        groups.append({"params": [parameter], "lr": 3e-3 * factor, "weight_decay": decay})
    update.loss().backward()
    torch.optim.AdamW(groups).step()
    trained = weights(trainnb.train(job))
    for name, parameter in update.model.named_parameters():
        assert trained[name] == pytest.approx(parameter.detach().numpy(), abs=1e-6), name


@pytest.mark.parametrize(
    "layout",
    [
        slow({}),
        slow({"zero_stage": 2}),
        slow({"zero_stage": 3}),
        slow({"parallel.fsdp": True}),
        slow({"parallel.tensor": 2}),
    ],
    ids=str,
)
def test_every_layout_makes_the_same_update(tiny_job, grouped, tmp_path, layout, tiny_bert):
    job = tiny_job(tmp_path / "run", GROUPED | layout, processes=2)
    if "parallel.tensor" in layout:
        from helpers import make_tiny_bert

        job = trainnb.change(job, model=make_tiny_bert(tmp_path / "even", intermediate_size=32))
        grouped = trainnb.train(tiny_job(tmp_path / "one", GROUPED, model=job.model))
    assert_same_training(trainnb.train(job), grouped)


@pytest.mark.parametrize("field", ["optimizer.rate_factors", "optimizer.weight_decays"])
def test_a_pattern_that_matches_nothing_is_named_before_training(tiny_job, tmp_path, field):
    with pytest.raises(trainnb.TrainnbError, match=f"{field}: 'embedings' matches none.*Did you mean embeddings"):
        trainnb.check(tiny_job(None, {field: {"embedings": 0.5}})).require()
    with pytest.raises(trainnb.RunFailed, match="'embeddings' matches none of the model's trained weights"):
        trainnb.train(tiny_job(tmp_path / "run", {field: {"embeddings": 0.5}}, freeze=["embeddings"]))


@pytest.mark.slow
def test_a_range_test_suggests_a_rate_that_trains_and_leaves_nothing(tiny_job, tmp_path):
    job = tiny_job(tmp_path / "runs" / "run", {"checkpoints.monitor": None}, global_batch_size=45, max_steps=30)
    test = trainnb.find_learning_rate(job, highest=10)
    assert list((tmp_path / "runs").iterdir()) == [] and test.table.learning_rate.is_monotonic_increasing
    assert len(test.table) < 100 and test.plot().axes[0].get_xscale() == "log"
    factors = {"low": 0.01, "suggested": 1, "high": 100}
    jobs = [
        trainnb.change(job, run_dir=tmp_path / name, learning_rate=test.suggestion * by) for name, by in factors.items()
    ]
    low, suggested, high = (trainnb.train(one).metrics.loss.iloc[-1] for one in jobs)
    assert suggested < min(low, high) / 2


def test_a_range_test_reports_a_failure_that_is_no_divergence(tiny_job, tmp_path):
    with pytest.raises(trainnb.RunFailed, match="leaves nothing to train"):
        trainnb.find_learning_rate(tiny_job(tmp_path / "run", freeze=["*"]))
