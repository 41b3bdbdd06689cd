"""Each hook has its effect, alike on one worker and on two, and across a kill."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_identical, assert_same_training, losses, read_lines, updates, wait_for, weights

import trainnb
from trainnb.rundir.checkpoints import saved_step

SAVING = {"checkpoint_every": 2, "eval_every": 2}


class Mortal(trainnb.Hooks):
    """Kills its worker in update 5, once, if there is a file `kill` beside the run."""

    name, version = "test", 1

    def on_update(self, event):
        if event.step == 5 and (flag := Path(self.job.run_dir).with_suffix(".kill")).exists():
            flag.unlink()
            wait_for(lambda: saved_step(Path(self.job.run_dir, "checkpoints")) == 4)
            os.kill(os.getpid(), signal.SIGKILL)


class Edit(Mortal):
    def edit_model(self, model):
        torch.nn.init.zeros_(model.classifier.weight)
        model.bert.pooler.dense.weight.data.normal_(0, 0.3)
        model.bert.embeddings.requires_grad_(False)


class Annealed(Mortal):
    factor = 2.0

    def loss(self, logits, labels):
        return self.factor * F.cross_entropy(logits, labels, reduction="none")

    def on_update(self, event):
        self.factor += 1
        super().on_update(event)


class Momentum(Mortal):
    optimizer_state = ("momentum_buffer",)

    def optimizer(self, groups):
        return torch.optim.SGD(groups, lr=self.job.learning_rate, momentum=0.9)


class Factored(Mortal):
    def optimizer(self, groups):
        # A key's bias has no true gradient, and Adafactor would make full steps of its rounding errors.
        return torch.optim.Adafactor(groups, lr=self.job.learning_rate, eps=(1e-4, 1e-3))


class Paired(Mortal):
    def optimizer(self, groups):
        matrices, rest = groups
        lr = self.job.learning_rate
        return [torch.optim.Muon([matrices], lr=lr), torch.optim.AdamW([rest], lr=lr)]


class Untidy(Mortal):
    """A list in the class body, parts of the model in a list, and an `__init__` that draws and skips the base's."""

    seen = []

    def __init__(self, job):
        self.offsets = torch.nn.Parameter(torch.randn(3), requires_grad=False)

    def edit_model(self, model):
        self.heads = [model.classifier]

    def score(self, predictions):
        self.seen.append(len(predictions))
        return {}

    def loss(self, logits, labels):
        return (1 + len(self.seen)) * F.cross_entropy(logits + self.offsets, labels, reduction="none")

    def on_update(self, event):
        self.seen.append(event.loss)
        assert self.heads[0] is event.model.classifier
        super().on_update(event)


class Recall(Mortal):
    scores = {"first_recall": "min"}

    def score(self, predictions):
        first = predictions[predictions.reference == "100"]
        return {"first_recall": (first.label == "100").mean(), "rows": len(predictions)}


class Watch(Mortal):
    def __init__(self, job):
        super().__init__(job)
        self.seen, self.evaluations = [], 0

    def on_update(self, event):
        self.seen.append(event.loss)
        event.log(doubled=2 * event.loss, seen=len(self.seen), norm=event.model.classifier.weight.norm())
        super().on_update(event)
        if len(self.seen) == 7:
            event.stop()

    def on_evaluation(self, event):
        self.evaluations += 1
        event.log(number=self.evaluations, right=(event.predictions.label == event.predictions.reference).mean())

    def on_end(self, event):
        Path(self.job.run_dir, "end.json").write_text(json.dumps([event.summary["steps"], len(event.predictions)]))


def evaluations(run):
    return {line["step"]: line["eval"] for line in read_lines(run.path / "metrics.jsonl") if "eval" in line}


@pytest.fixture(scope="module")
def make(tiny_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hooks")

    def make(hooks, name, changes=None, **fields):
        job = tiny_job(folder / f"{hooks and hooks.__name__}-{name}", {"checkpoints.monitor": None}, **SAVING)
        monitor = {"checkpoints.monitor": "first_recall"} if hooks is Recall else {}
        return trainnb.change(hooks.attach(job) if hooks else job, monitor | (changes or {}), **fields)

    return make


@pytest.fixture(scope="module")
def plain(make):
    return trainnb.train(make(None, "one"))


def train_across_a_kill(job):
    Path(job.run_dir).with_suffix(".kill").touch()
    with pytest.raises(trainnb.RunFailed):
        trainnb.train(job)
    run = trainnb.train(job)
    assert "Resuming from update 4" in (run.path / "logs" / "events.log").read_text()
    return run


@pytest.mark.slow
@pytest.mark.parametrize("hooks", [Edit, Annealed, Momentum, Factored, Recall, Watch, Untidy])
def test_a_hook_acts_alike_on_two_workers_and_across_a_kill(make, hooks):
    one = trainnb.train(make(hooks, "one"))
    two = trainnb.train(make(hooks, "two", processes=2, micro_batch_size=4))
    killed = train_across_a_kill(make(hooks, "killed"))
    assert_same_training(two, one)
    assert_identical(killed, one)
    assert evaluations(killed) == evaluations(one) and two.summary["model_step"] == one.summary["model_step"]
    for step, scores in evaluations(one).items():
        assert evaluations(two)[step] == pytest.approx(scores, abs=1e-4)
    for run in (two, killed):
        assert [line.get("seen") for line in updates(run)] == [line.get("seen") for line in updates(one)]


def test_an_edit_sets_values_and_freezes(make, plain, tiny_bert):
    from safetensors.numpy import load_file

    run = trainnb.train(make(Edit, "one"))
    assert losses(run)[0] == pytest.approx(torch.tensor(3.0).log().item(), abs=1e-3) != losses(plain)[0]
    name, first = "embeddings.word_embeddings.weight", load_file(tiny_bert / "model.safetensors")
    assert (weights(run)[f"bert.{name}"] == first[name]).all() and (weights(plain)[f"bert.{name}"] != first[name]).any()


def test_a_loss_replaces_the_heads(make, plain):
    assert losses(trainnb.train(make(Annealed, "one")))[0] == pytest.approx(2 * losses(plain)[0])


def test_an_optimizer_makes_the_update_that_torch_would(make):
    job = make(Momentum, "one")
    first = trainnb.replay(trainnb.change(job, run_dir=f"{job.run_dir}-replay"), 1)
    first.loss().backward()
    torch.nn.utils.clip_grad_norm_(first.model.parameters(), 1.0)
    run = trainnb.train(make(Momentum, "short", max_steps=1))
    bias = first.model.classifier.bias
    assert weights(run)["classifier.bias"] == pytest.approx((bias - 3e-3 * bias.grad).tolist(), abs=1e-8)
    assert sorted(file.name for file in run.checkpoints[0].glob("opt*")) == ["optimizer-momentum_buffer.safetensors"]


def test_a_score_picks_the_best_weights(make):
    run = trainnb.train(make(Recall, "one"))
    recalls = {step: scores["first_recall"] for step, scores in evaluations(run).items()}
    assert len(set(recalls.values())) > 1 and run.summary["model_step"] == min(recalls, key=recalls.get)
    assert (run.summary["eval"]["first_recall"], run.summary["eval"]["rows"]) == (min(recalls.values()), 13)


def test_hooks_watch_log_and_stop(make, plain):
    run = trainnb.train(make(Watch, "one"))
    assert losses(run) == losses(plain)[:7] and [line["doubled"] / 2 for line in updates(run)] == losses(run)
    assert updates(run)[-1]["norm"] == pytest.approx(torch.tensor(weights(run)["classifier.weight"]).norm().item())
    assert [(one["number"], one["right"]) for one in evaluations(run).values()] == [
        (number, one["accuracy"]) for number, one in enumerate(evaluations(run).values(), 1)
    ]
    assert run.summary["stopped_early"] and json.loads((run.path / "end.json").read_text()) == [7, 7]


@pytest.mark.system(reason="a run on each engine")
@pytest.mark.parametrize("layout", [{"zero_stage": 1}, {"zero_stage": 3}, {"parallel.fsdp": True}], ids=str)
@pytest.mark.parametrize("hooks", [Momentum, Edit])
def test_hooks_work_sharded_and_resume_on_one_worker(make, hooks, layout):
    job = make(hooks, "-".join(map(str, *layout.items())).replace(".", "-"))
    Path(job.run_dir).with_suffix(".kill").touch()
    with pytest.raises(trainnb.RunFailed):
        trainnb.train(trainnb.change(job, layout, processes=2))
    assert saved_step(Path(job.run_dir, "checkpoints")) == 4
    assert_same_training(trainnb.train(job), trainnb.train(make(hooks, "one")))


@pytest.mark.slow
def test_an_optimizer_without_state_resumes(make):
    class Plain(Mortal):
        optimizer_state = ()

        def optimizer(self, groups):
            return torch.optim.SGD(groups, lr=self.job.learning_rate)

    assert_identical(train_across_a_kill(make(Plain, "killed")), trainnb.train(make(Plain, "one")))


@pytest.mark.slow
def test_muon_beside_adamw_follows_the_schedule_across_a_kill(make):
    one = trainnb.train(make(Paired, "one"))
    assert_identical(train_across_a_kill(make(Paired, "killed")), one)
    constant = trainnb.train(make(Paired, "constant", {"schedule.decay": "none"}))
    assert losses(one)[:2] == losses(constant)[:2] and losses(one)[-1] != losses(constant)[-1]


def test_an_optimizer_that_cannot_be_sharded_is_refused_by_name(make):
    with pytest.raises(trainnb.TrainnbError, match="'test' make an optimizer that zero_stage cannot shard"):
        trainnb.check(make(Factored, "zero", zero_stage=2)).require()

    class Claimed(Factored):
        optimizer_state = ("row_var", "col_var", "variance")

    with pytest.raises(trainnb.RunFailed, match="Adafactor cannot be sharded"):
        trainnb.train(job := make(Claimed, "one"))
    assert trainnb.Run(job.run_dir).metrics.empty


def test_a_monitored_score_that_never_comes_is_named_before_training(make):
    class Misspelt(Recall):
        def score(self, predictions):
            return {"frist_recall": 1}

    with pytest.raises(trainnb.RunFailed, match="'first_recall' is declared.*Did you mean frist_recall"):
        trainnb.train(job := make(Misspelt, "one", {"checkpoints.monitor": "first_recall"}))
    assert trainnb.Run(job.run_dir).metrics.empty


def test_a_model_with_new_tensors_is_not_exported_as_the_stock_one(make):
    class Deeper(Mortal):
        def edit_model(self, model):
            model.classifier = torch.nn.Sequential(torch.nn.Linear(18, 5), torch.nn.Tanh(), torch.nn.Linear(5, 3))

    run = trainnb.train(job := make(Deeper, "one"))
    assert trainnb.load_model(run)["classifier.2.weight"].shape == (3, 5)
    assert not (run.path / "model" / "config.json").exists()
    assert "edit_model has added" in (run.path / "logs" / "events.log").read_text()
    assert trainnb.train(job).summary == run.summary


def test_a_tied_weight_is_exported(make):
    class Shared(Mortal):
        def edit_model(self, model):
            first, second = model.bert.encoder.layer
            second.output.dense.weight = first.output.dense.weight

    run = trainnb.train(make(Shared, "one"))
    assert "bert.encoder.layer.0.output.dense.weight" in trainnb.load_model(run)
    assert "such as bert.encoder.layer.1.output.dense.weight" in (run.path / "logs" / "events.log").read_text()


def test_a_score_without_a_value_does_not_fail_the_hook_that_reads_it(make):
    class Undefined(Mortal):
        def score(self, predictions):
            return {"precision": float("nan")}

        def on_evaluation(self, event):
            event.log(good=int(event.precision > 0.9))

    assert [one["good"] for one in evaluations(trainnb.train(make(Undefined, "one"))).values()] == [0] * 5


def test_whoever_loads_a_model_is_told_of_an_edit_that_it_lacks(make, capsys):
    class Rewired(Mortal):
        def edit_model(self, model):
            model.classifier.register_forward_hook(lambda module, inputs, logits: -logits)

    run = trainnb.train(make(Rewired, "one"))
    capsys.readouterr()
    trainnb.load_model(run)
    assert "edit_model has changed classifier, which model/ cannot hold" in capsys.readouterr().err


def test_an_edit_that_the_fast_path_would_skip_is_refused(make):
    class Inner(Mortal):
        def edit_model(self, model):
            model.bert.encoder.layer[0].intermediate.register_forward_hook(lambda module, inputs, wide: 0 * wide)

    with pytest.raises(trainnb.RunFailed, match="layer.0.intermediate, which the fast path never calls"):
        trainnb.train(job := make(Inner, "one"))
    assert len(losses(trainnb.train(trainnb.change(job, fast_path=False)))) == 10


def test_an_edit_of_the_hooks_is_noticed(make):
    trainnb.train(make(Annealed, "one"))
    edited = type("Annealed", (Mortal,), {"factor": 3.0, "loss": Annealed.loss})
    (finding,) = (one for one in trainnb.check(make(edited, "one")).findings if one.field == "hooks.version")
    assert "hooks' code has changed" in finding.message and "Annealed.factor" in finding.message


CELL = """
import trainnb
PASSWORD = "swordfish"
class Mine(trainnb.Hooks):
    name, version = "mine", 1
    def on_update(self, event):
        if event.step == 5:
            BODY
trainnb.save_job(Mine.attach(trainnb.load_job("job.yaml")), "job.yaml")
"""


def attached_in_ipython(job, body, folder):
    trainnb.save_job(job, folder / "job.yaml")
    code = "import sys, IPython; IPython.InteractiveShell.instance().run_cell(sys.argv[1], True).raise_error()"
    env = {**os.environ, "IPYTHONDIR": str(folder)}
    subprocess.run([sys.executable, "-c", code, CELL.replace("BODY", body)], cwd=folder, env=env, check=True)
    return trainnb.load_job(folder / "job.yaml")


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_a_hook_that_raises_shows_its_line_and_loses_no_checkpoint(tiny_job, tmp_path, processes):
    job = tiny_job(tmp_path / "run", checkpoint_every=4, processes=processes)
    job = attached_in_ipython(job, "event.log(ratio=event.loss / 0)", tmp_path)
    with pytest.raises(trainnb.RunFailed, match=r"(?s)in on_update\s+event.log\(ratio=event.loss / 0\).*ZeroDivision"):
        trainnb.train(job)
    assert saved_step(tmp_path / "run" / "checkpoints") == 4 and len(updates(job.run_dir)) == 5
    assert b"swordfish" not in Path(job.hooks.code).read_bytes()
    assert len(losses(trainnb.train(attached_in_ipython(job, "pass", tmp_path)))) == 10


@pytest.mark.slow
def test_a_breakpoint_in_a_worker_points_to_replay(tiny_job, tmp_path):
    with pytest.raises(trainnb.RunFailed, match="on_update reached a breakpoint on line .*trainnb.replay"):
        trainnb.train(attached_in_ipython(tiny_job(tmp_path / "run"), "breakpoint()", tmp_path))


@pytest.mark.system(reason="two submitted notebooks")
@pytest.mark.cold
def test_hooks_are_submitted_with_the_job_or_in_the_recipe(tiny_job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("site.yaml").write_text("scheduler: none")
    job = tiny_job(None, cluster="site.yaml")
    plain = trainnb.train(job)
    with_job = trainnb.submit(attached_in_ipython(job, "event.stop()", tmp_path))
    trainnb.save_job(job, "job.yaml")
    hooks = CELL.replace("BODY", "event.stop()").partition("trainnb.save_job")[0]
    cells = ["config = 'job.yaml'", hooks, "trainnb.train(Mine.attach(trainnb.from_parameters(globals())))"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.cells[0].metadata.tags = ["parameters"]
    nbformat.write(notebook, "mine.ipynb")
    for run in (with_job, trainnb.submit("mine.ipynb")):
        assert run.wait(300)["state"] == "finished" and losses(run) == losses(plain)[:5]


@pytest.mark.system(reason="a run on each kind of mesh")
@pytest.mark.parametrize("kind", ["pipeline", "context"])
def test_a_split_language_model_takes_a_loss_an_optimizer_and_layer_decay(kind, tmp_path):
    from causal_fixtures import causal_job, make_tiny_lm, write_chats

    class Both(Annealed, Momentum):
        pass

    job = Both.attach(causal_job(make_tiny_lm(tmp_path / "model"), write_chats(tmp_path / "data")))
    job = trainnb.change(job, {"optimizer.layer_decay": 0.5}, max_steps=3, learning_rate=0.1, dropout=0, device="cpu")
    split = trainnb.change(job, {f"parallel.{kind}": 2}, run_dir=tmp_path / "split", processes=2, micro_batch_size=2)
    assert_same_training(
        trainnb.train(split), trainnb.train(trainnb.change(job, run_dir=tmp_path / "one", processes=1))
    )


def test_the_status_says_training_again_once_an_evaluation_is_over(tiny_job, tmp_path):
    class Reading(trainnb.Hooks):
        name, version = "reading", 1

        def loss(self, logits, labels):
            if torch.is_grad_enabled():
                assert trainnb.Run(self.job.run_dir).status["activity"] == "training"
            return F.cross_entropy(logits, labels, reduction="none")

    job = tiny_job(tmp_path / "run", {"checkpoints.monitor": None}, eval_every=2, checkpoint_every=0)
    assert trainnb.train(Reading.attach(job)).status["state"] == "finished"
