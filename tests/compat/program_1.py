"""A user's program for release 1, with all that its docs/api.md lists. A change that needs an edit here breaks users.

It runs in a folder with `headlines` (45, 13 and 7 rows) and `bert`, on a Slurm that starts no job. Each object is named
after its type, and nothing is conditional: that is how test_release_interface.py sees that nothing is left out.
"""

import contextlib
import io
import json
import os
import signal
import sys
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import papermill
import torch

import trainnb


def command(*arguments, keys="", fails=False):
    """The document that `trainnb ARGUMENTS --json` prints, which has all of `keys`."""
    (script,), code = entry_points(group="console_scripts", name="trainnb"), 0
    argv = ["trainnb", *map(str, arguments), "--json"]
    with mock.patch.object(sys, "argv", argv), contextlib.redirect_stdout(io.StringIO()) as output:
        with mock.patch("signal.signal"):  # The handlers of a command must not outlive it.
            try:
                code = script.load()()
            except SystemExit as end:
                code = end.code
    assert bool(code) == fails, output.getvalue()
    document = json.loads(output.getvalue())
    assert document.keys() >= set(keys.split()), document
    return document


def error_of(function, *arguments):
    try:
        function(*arguments)
    except trainnb.TrainnbError as error:
        return error
    raise AssertionError("it did not raise")


os.environ |= {"TRAINNB_CACHE": os.path.abspath("cache"), "TRAINNB_ONEDNN": "0"}
Path("site.yaml").write_text("partition: batch\n")
assert trainnb.__version__[0].isdigit()

# Jobs

presets = {
    "classify": ["tnews", "tnews-3.9b"],
    "pretrain": ["bert-tiny", "bert-large-two-phase", "bert-1.5b-gaudi"],
    "asr": ["ebranchformer-tiny", "ebranchformer-small"],
    "whisper": ["whisper-tiny", "whisper-large-v3-ascend"],
    "custom": ["custom", "custom-lm"],
}
assert all(trainnb.preset(name).task.kind == kind for kind, names in presets.items() for name in names)

small = {"data": "headlines", "model": "bert", "global_batch_size": 12, "max_steps": 6, "processes": 1}
job = trainnb.preset("tnews", **small, overrides={"device": "cpu", "task.max_length": 32})
assert isinstance(job, trainnb.Job) and (job.task.max_length, job.global_batch_size) == (32, 12)
job = trainnb.change(job, {"optimizer.weight_decay": 0.1}, seed=7, run_dir="grid/seed=7")
assert (job.optimizer.weight_decay, job.seed) == (0.1, 7)
assert trainnb.change(job=job, overrides={"seed": 8}).seed == 8
trainnb.save_job(job, "job.yaml")
trainnb.save_job(job=job, path=Path("same.yaml"))
assert trainnb.load_job("job.yaml") == trainnb.load_job(path=Path("same.yaml")) == job
Path("short.yaml").write_text("preset: tnews\nseed: 3\n")
assert trainnb.load_job("short.yaml") == trainnb.preset("tnews", seed=3)

trainnb_error = error_of(trainnb.change, job, {"global_batch_size": 0})
assert trainnb_error.field == "global_batch_size"

# Checks

check = trainnb.check(job)
check.require()
plan = check.plan
assert (plan.nodes, plan.processes, plan.global_batch_size, plan.micro_batch_size) == (1, 1, 12, 12)
assert (plan.accumulation_steps, plan.zero_stage, plan.precision, plan.total_steps) == (1, None, "fp32", 6)
assert plan.learning_rate == 5e-5 and not plan.phases and check.deepspeed is None
assert [phase.total_steps for phase in trainnb.check(trainnb.preset("bert-large-two-phase")).plan.phases] == [
    7038,
    1563,
]
assert trainnb.check(job=trainnb.change(job, zero_stage=2)).deepspeed["zero_optimization"]["stage"] == 2
check = trainnb.check(trainnb.change(job, data=os.path.abspath("absent")))
finding = next(finding for finding in check.findings if finding.level == "error")
assert finding.field == "data" == error_of(check.require).field and "absent" in finding.message
assert list(trainnb.preview(job).table["text"]) == list(trainnb.preview(job=job).table["text"]) != []
assert trainnb.prepare(job).plan == trainnb.prepare(job=job).plan == plan and any(Path("cache").iterdir())

# A run

run = trainnb.train(job)
assert isinstance(run, trainnb.Run) and run.path == Path(run) == Path("grid/seed=7").absolute()
assert trainnb.train(job=job).path == trainnb.Run("grid/seed=7").path == trainnb.Run(path=run).path
assert run.job == job and run.job_id is None
assert run.status.keys() >= {"state", "step", "error", "reason"} and run.status["state"] == "finished"
assert run.summary.keys() >= {"steps", "world_size", "zero_stage", "samples_per_second", "eval", "splits", "dropped"}
assert run.summary.keys() >= {"model_step", "stopped_early", "timing"} and run.summary["steps"] == 6
assert set(run.metrics) >= {"step", "loss", "learning_rate", "grad_norm", "step_seconds", "samples", "tokens"}
assert len(run.predictions) == 7
assert run.checkpoints[0].name.startswith("step-00000006") and (run.checkpoints[0] / "state.json").is_file()
files = "config.yaml status.json metrics.jsonl summary.json predictions.jsonl data.json model/trainnb.json logs"
assert all((run.path / name).exists() for name in files.split())
assert run.logs(0, 1) == run.logs(rank=0, lines=1) != "" and run.logs(0, 1) in run.logs()
assert run.plot().axes and run.plot_confusion().axes
assert run.plot_confusion("validation").axes and run.plot_confusion(split="validation").axes
assert run.watch() is not None
assert run.wait()["state"] == run.wait(5)["state"] == run.wait(timeout=5)["state"] == "finished"

classify = trainnb.load_model(run)
assert isinstance(classify.model, torch.nn.Module) and classify("球队").keys() >= {"label", "name", "score"}
assert trainnb.load_model(path=run.path / "model")(["球队"]) == [classify("球队")]

editor = trainnb.edit(job)
assert editor.job == job == trainnb.edit(source="job.yaml").job and editor.run is None
assert trainnb.edit().job == trainnb.preset("tnews")

# A task of one's own


class Line(trainnb.CustomTask):
    name, version = "line", 1

    def data(self):
        return {"train": [(x / 20, x / 10) for x in range(16)], "validation": [(0.5, 1.0), (0.25, 0.5)]}

    def model(self):
        return torch.nn.Linear(1, 1)

    def collate(self, examples):
        return dict(zip("xy", torch.tensor(examples).split(1, dim=1), strict=True))

    def loss(self, model, batch):
        signal_file = Path(self.job.run_dir).with_name("signal")
        with contextlib.suppress(FileNotFoundError):
            signal_file.unlink()
            signal.raise_signal(signal.SIGUSR1)
        return (model(batch["x"]) - batch["y"]).square().sum()

    def targets(self, batch):
        return 2 * len(batch["y"])

    def predict(self, model, batch):
        return [{"x": x} for x in batch["x"][:, 0]]

    def export(self, folder):
        (folder / "note.txt").write_text(f"{self.name} {self.version}")


class Broken(Line):
    def model(self):
        raise ValueError("no model today")


start = trainnb.preset("custom", global_batch_size=4, processes=1, run_dir="own/line", overrides={"device": "cpu"})
Path("own").mkdir()
Path("own/signal").touch()
assert isinstance(error_of(trainnb.train, Line.attach(start)), trainnb.RunStopped)
assert trainnb.Run("own/line").status["step"] == 1 and trainnb.Run("own/line").summary is None
line = trainnb.train(Line.attach(job=start))
assert list(line.metrics["tokens"]) == [8] * 4 and list(line.predictions["x"]) == [0.5, 0.25]
assert (line.path / "model/note.txt").read_text() == "line 1" and trainnb.load_model(line).keys() == {"weight", "bias"}
failed = error_of(trainnb.train, Broken.attach(trainnb.change(start, run_dir="own/broken")))
assert isinstance(failed, trainnb.RunFailed) and "no model today" in str(failed)

runs = trainnb.runs("own")
assert dict(runs.table["state"]) == {"line": "finished", "broken": "failed"} and runs["line"].path == line.path
assert runs.plot("line").axes and runs.plot().axes
assert list(trainnb.runs(folder="grid").table.index) == ["seed=7"]

# Recipes, and the queue

parameters = {
    **{
        "preset": "tnews",
        "config": None,
        "run_dir": os.path.abspath("runs/first"),
        "cluster": os.path.abspath("site.yaml"),
    },
    **{"data": os.path.abspath("headlines"), "model": os.path.abspath("bert"), "nodes": 2, "processes": 3},
    **{"zero_stage": 1, "precision": "bf16", "global_batch_size": 18, "micro_batch_size": 1, "eval_batch_size": 5},
    **{"learning_rate": 0.01, "epochs": 2, "max_steps": None, "seed": 4, "dropout": 0.2, "log_every": 6},
    **{"eval_every": 7, "checkpoint_every": 8, "max_train_examples": 40, "max_eval_examples": 9},
    "overrides": {"device": "cpu"},
}
described = trainnb.from_parameters(parameters)
assert all(getattr(described, name) == parameters[name] for name in parameters.keys() - {"config", "overrides"})
assert described.device == "cpu"
assert trainnb.from_parameters(namespace={"config": "job.yaml", "max_steps": 9}) == trainnb.change(job, max_steps=9)

recipes = {"tnews": "classify", "bert_pretrain": "pretrain", "ebranchformer_asr": "asr", "whisper": "whisper"}
for recipe, kind in {**recipes, "custom_task": "custom"}.items():
    declared = papermill.inspect_notebook(command("new", recipe, "copies", keys="path")["path"])
    assert declared.keys() >= parameters.keys(), recipe
    assert trainnb.from_parameters({name: eval(one["default"]) for name, one in declared.items()}).task.kind == kind

first = trainnb.submit("copies/tnews.ipynb", **parameters)
assert first.status["state"] == "queued" and first.job_id
assert trainnb.change(first.job, cluster="site.yaml") == described
on_site = {"cluster": "site.yaml"}
assert "#SBATCH --nodes=2" in trainnb.batch_script("tnews", **parameters)
assert "#SBATCH --nodes=1" in trainnb.batch_script("tnews", after=[first], prepare=True, **parameters)
run = trainnb.submit(job, after=first, prepare=True, run_dir="runs/second", **on_site)
assert run.status["state"] == "queued" and run.job_id != first.job_id
run.cancel()
assert run.wait(30)["state"] == "stopped"
assert len(trainnb.runs().table) == 2

sweep = trainnb.sweep(job, {"seed": [1, 2]}, after=first, max_parallel=1, run_dir="seeds", **on_site)
assert sweep.path == Path("seeds").absolute() and [one.job.seed for one in sweep.runs] == [1, 2]
assert list(sweep.table["state"]) == ["queued"] * 2
sweep.cancel()
assert list(sweep.wait(30)["state"]) == list(sweep.wait(timeout=30)["state"]) == ["stopped"] * 2

# Logs

entry = " iteration {:8}/     100 | elapsed time per iteration (ms): {} | lm loss: 1.0E+00 |\n"
Path("fast.log").write_text("".join(entry.format(step, 250.0) for step in range(1, 21)))
crash = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
Path("slow.log").write_text("".join(entry.format(step, 500.0) for step in range(1, 21)) + crash + "\n")

throughput = trainnb.throughput("slow.log", "11:20", global_batch_size=8, sequence_length=10, devices=2, log_every=1)
assert (throughput.format, throughput.steps, throughput.first_step, throughput.last_step) == ("megatron", 10, 11, 20)
assert throughput.step_seconds == throughput.median_step_seconds == throughput.p95_step_seconds == 0.5
assert (throughput.samples_per_second, throughput.tokens_per_second, throughput.global_batch_size) == (16, 160, 8)
assert (throughput.devices, throughput.total_steps, throughput.remaining_seconds) == (2, 100, 40)
assert throughput.stalls == [] and throughput.notes and len(throughput.table) == 20 and throughput.plot().axes
failure = throughput.failure
assert (failure.kind, failure.line, failure.text) == ("out_of_memory", 21, crash)
assert failure.file is None and failure.earlier is None
comparison = trainnb.throughput(source=["slow.log", "fast.log"], steps="11:", global_batch_size=8, devices=[2, 8])
assert [one.step_seconds for one in comparison.runs] == [0.5, 0.25] and len(comparison.table) == 40
assert (comparison.speedups, comparison.efficiencies) == ([1, 2], [1, 0.5]) and comparison.plot().axes
assert trainnb.throughput(line).format == "trainnb"

supplied = {"source": "slow.log", "steps": "11:20", "global_batch_size": 8, "sequence_length": 10}
supplied |= {"devices": 2, "log_every": 1}
notebook = command("new", "throughput", keys="path")["path"]
assert papermill.inspect_notebook(notebook).keys() >= supplied.keys()
cells = papermill.execute_notebook(notebook, None, supplied, progress_bar=False).cells
assert "slow.log" in json.dumps([cell.get("outputs") for cell in cells])

# A launch script

Path("train.sh").write_text(
    "#!/bin/bash\nfrobnicate --all\ndeepspeed --hostfile hosts finetune_classification.py --data_dir headlines "
    "--pretrained_model_path $MODEL --train_batchsize 4 --learning_rate $1 --max_epochs 2\n"
)
imported_script = trainnb.import_script("train.sh", variables={"MODEL": "bert"}, arguments=[0.03], nodes=2, processes=4)
assert imported_script.plan["global_batch_size"] == 32 and imported_script.job.learning_rate == 0.03
assert imported_script.job.model == job.model and all(one.message for one in imported_script.findings)
unread = imported_script.unread[0]
assert (unread.line, unread.text, unread.file) == (2, "frobnicate", None) and unread.reason
imported_script.save("imported.yaml")
imported_script.save(path="again.yaml")
assert trainnb.load_job("imported.yaml") == trainnb.load_job("again.yaml") == imported_script.job
assert trainnb.import_script(script="train.sh").plan["learning_rate"] is None

# Commands

assert command("status", "absent", keys="error field", fails=True)["field"] == "run_dir"
assert command("check", "job.yaml", "-p", "max_steps", 9, keys="plan findings deepspeed")["plan"]["total_steps"] == 9
assert command("check", "absent", fails=True)["findings"][0].keys() >= {"level", "field", "message"}
(phase,) = command("prepare", "job.yaml", "-p", "max_train_examples", 30, keys="phases")["phases"]
assert phase["rows"]["train"] == 30 and not phase["dropped"]

config, site = ("-p", "config", "job.yaml"), ("-p", "cluster", "site.yaml")
assert "--partition=batch" in command("submit", "tnews", *config, *site, "--dry-run", keys="script")["script"]
assert command("submit", "tnews", *config, *site, "--wait")["state"] == "finished"
third = command(
    *("submit", "tnews", *config, *site, "-p", "run_dir", "runs/third", "--after", first.path, "--prepare"),
    keys="run_dir job_id state step error reason",
)
assert command("status", third["run_dir"], keys="run_dir failure state step error reason")["state"] == "queued"
assert command("cancel", third["run_dir"], keys="run_dir failure state step error reason")["state"] == "stopped"
assert command("logs", line.path, "--rank", 0, "--lines", 1, keys="rank log")["log"] == line.logs(0, 1)
swept = command(
    *("sweep", "tnews", "{seed: [7]}", *config, *site, "-p", "run_dir", "grid"),
    *("--after", line.path, "--max-parallel", 1, "--wait"),
    keys="sweep_dir runs",
)
assert [one["state"] for one in swept["runs"]] == ["finished"]

assert "slurm" in command("site", keys="examples")["examples"]
assert "partition" in command("site", "slurm", keys="text")["text"]
figures = command(
    *("throughput", "slow.log", "--steps", "11:20", "--global-batch-size", 8, "--sequence-length", 10),
    *("--devices", 2, "--log-every", 1, "--plot", "speed.png"),
    keys="format steps first_step last_step step_seconds median_step_seconds p95_step_seconds samples_per_second "
    "tokens_per_second remaining_seconds total_steps stalls failure breakdown notes",
)
assert figures["tokens_per_second"] == 160 and Path("speed.png").stat().st_size
assert figures["failure"].keys() >= {"kind", "line", "text", "file"}
compared = command("throughput", "slow.log", "fast.log", "--global-batch-size", 8, "--devices", 2, "--devices", 8)
assert (compared["runs"][1]["speedup"], compared["runs"][1]["scaling_efficiency"]) == (2, 0.5)

report = command(
    *("doctor", "site.yaml", "-p", "nodes", 1, "-p", "overrides", "{device: cpu}", "--queue-minutes", 0),
    keys="healthy findings",
    fails=True,
)
assert not report["healthy"] and [one["field"] for one in report["findings"] if one["level"] == "error"] == ["queue"]
assert command("doctor", "-p", "epochs", 1, fails=True)["field"] == "epochs"
read = command(
    *("import", "train.sh", "0.03", "-v", "MODEL=bert", "--nodes", 2, "--processes", 4, "-o", "written.yaml"),
    keys="plan findings unread",
)
assert read["plan"] == imported_script.plan and trainnb.load_job("written.yaml") == imported_script.job
