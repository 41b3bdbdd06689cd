"""What tests share that is not a fixture."""

import json
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import trainnb

REPOSITORY = Path(__file__).parents[2]
TOPICS = {"100": "球队比赛冠军", "104": "股票银行市场", "106": "学生老师考试"}
FILLER = "今天的新闻很多人说"
# Softmax cancels a key's bias, so its true gradient is zero, and Adam makes steps of the rounding errors.
# By the end of a tensor's name: which part of its last axis is such a bias, from and to.
KEY_BIASES = {
    ".key.bias": (0, 1),
    ".k_lin.bias": (0, 1),
    "query_key_value.bias": (1 / 3, 2 / 3),
    "cross_key_value.bias": (0, 1 / 2),
    "attention.distance.weight": (5 / 6, 1),  # What multiplies the slowest cosines, which are 1 across a short clip.
}


def slow(*values, **options):
    """A case of a parametrized test that `make test-fast` leaves out."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def write_headlines(folder, sizes=(45, 13, 7)):
    """Random strings, in which a few characters give the class away."""
    rng = random.Random(0)
    for name, size in zip(("train", "dev", "test"), sizes, strict=True):
        rows = []
        for index in range(size):
            label = list(TOPICS)[index % 3]
            text = "".join(rng.choices(TOPICS[label] * 3 + FILLER, k=rng.randint(3, 20)))
            rows.append(
                {"id": 1000 + index, "sentence": text} if name == "test" else {"sentence": text, "label": label}
            )
        (folder / f"{name}.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def make_tiny_bert(folder, **config):
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *dict.fromkeys("".join(TOPICS.values()) + FILLER)]
    BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    # Odd sizes, so that two workers cannot share every tensor evenly.
    sizes = {"hidden_size": 18, "num_attention_heads": 2, "intermediate_size": 33, "num_hidden_layers": 2}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(tokens), **{**sizes, "initializer_range": 0.2, **config})).save_pretrained(
        folder
    )
    return folder


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def updates(run):
    """The lines of a run's metrics.jsonl that are updates. `run` is a Run or its path."""
    return [record for record in read_lines(Path(run) / "metrics.jsonl") if "loss" in record]


def losses(run):
    return [record["loss"] for record in updates(run)]


def weights(run):
    from safetensors.numpy import load_file

    return {name: value for file in Path(run, "model").glob("*.safetensors") for name, value in load_file(file).items()}


def last_weights(run):
    from safetensors.numpy import load_file

    (checkpoint,) = Path(run, "checkpoints").glob(f"step-{updates(run)[-1]['step']:08d}*")
    return load_file(checkpoint / "model.safetensors")


def assert_same_losses(run, reference, tolerance=1e-4):
    """The same steps, with losses within `tolerance` and gradient norms within 0.1%."""
    ours, theirs = updates(run), updates(reference)
    assert ours
    for name in ("step", "samples", "tokens", "learning_rate"):
        assert [record[name] for record in ours] == [record[name] for record in theirs]
    assert losses(run) == pytest.approx(losses(reference), abs=tolerance)
    assert [record["grad_norm"] for record in ours] == pytest.approx(
        [record["grad_norm"] for record in theirs], rel=1e-3
    )


def largest_difference(name, ours, theirs):
    """Outside the keys' biases."""
    assert ours.shape == theirs.shape, name
    difference = abs(ours - theirs)
    for ending, part in KEY_BIASES.items():
        if name.endswith(ending):
            start, stop = (round(fraction * difference.shape[-1]) for fraction in part)
            difference[..., start:stop] = 0
    return float(difference.max())


def assert_same_training(run, reference):
    """What any layout must compute in fp32 without dropout: the same losses, gradient norms and weights.

    The exported model can be that of an earlier, better update, so the last checkpoint is compared too.
    """
    assert_same_losses(run, reference)
    for read in (weights, last_weights):
        ours, theirs = read(run), read(reference)
        assert ours and ours.keys() == theirs.keys()
        differences = {name: largest_difference(name, ours[name], theirs[name]) for name in ours}
        assert {name: difference for name, difference in differences.items() if not difference <= 1e-4} == {}


def assert_stopped_and_saved(run_dir, reason):
    run = trainnb.Run(run_dir)
    status = run.wait(120)
    assert (status["state"], status["reason"]) == ("stopped", reason)
    assert run.checkpoints[0].name == f"step-{status['step']:08d}"
    assert [record["step"] for record in updates(run)] == list(range(1, status["step"] + 1))


def assert_identical(run, reference):
    """Every loss and every final weight, to the last bit."""
    assert [(r["step"], r["loss"]) for r in updates(run)] == [(r["step"], r["loss"]) for r in updates(reference)]
    ours, theirs = weights(run), weights(reference)
    assert ours and ours.keys() == theirs.keys()
    assert [name for name in ours if (ours[name] != theirs[name]).any()] == []


def wait_for(condition, timeout=300, period=0.02):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(period)
    return value


def last_step(run_dir):
    """The step on the last whole line of metrics.jsonl."""
    path = Path(run_dir, "metrics.jsonl")
    lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    return json.loads(lines[-1])["step"] if lines else 0


class Training:
    """`trainnb.train(job)` in a process of its own, as a context that leaves nothing running."""

    def __init__(self, job, env=None):
        self.run_dir = Path(job.run_dir)
        file = self.run_dir.with_name(f"{self.run_dir.name}.yaml")
        trainnb.save_job(job, file)
        self.log = file.with_suffix(".log")
        code = "import sys, trainnb; trainnb.train(trainnb.load_job(sys.argv[1]))"
        with open(self.log, "w") as log:
            self.process = psutil.Popen([sys.executable, "-c", code, file], stdout=log, stderr=log, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            kill([*self.process.children(recursive=True), self.process])

    def until(self, condition, period=0.002):
        """Wait for `condition`, and fail with the output if the run ends first."""
        wait_for(lambda: condition() or self.process.poll() is not None, period=period)
        assert self.process.poll() is None or condition(), self.log.read_text()

    def workers(self):
        found = {}
        for child in self.process.children():
            with suppress(psutil.Error, KeyError):  # It is just starting, or is another child that has ended.
                if "trainnb.training.worker" in child.cmdline():
                    found[int(child.environ()["RANK"])] = child
        return [found[rank] for rank in sorted(found)]

    def end(self):
        """Wait for it, and give what it printed."""
        self.process.wait(300)
        return self.log.read_text()


def kill(processes):
    for process in processes:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            pass
    wait_for(lambda: not any(map(is_alive, processes)))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_at_step(job, step):
    """Start `job`, and SIGKILL all its processes once it has logged `step`."""
    with Training(job) as training:
        training.until(lambda: last_step(job.run_dir) >= step)
    assert trainnb.Run(job.run_dir).wait(60)["state"] == "failed"


def command(*arguments, **options):
    """Run one of the environment's programs, such as trainnb or papermill."""
    program = Path(sys.executable).with_name(arguments[0])
    return subprocess.run([program, *map(str, arguments[1:])], capture_output=True, text=True, **options)
