"""The readers of other tools' logs: real logs against independent calculations, and logs as they arrive in practice."""

import csv
import gzip
import json
import math
import random
import re
import statistics
import subprocess
from datetime import datetime

import numpy as np
import pytest
from helpers import command
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import trainnb
from trainnb.analysis.logs import scan
from trainnb.analysis.logs.formats.megatron import Megatron


def iteration(step, milliseconds=700.0, *, stamp=True, loss="2.104000E-01", total=300):
    head = " [2026-01-15 10:00:00]" if stamp else ""
    return (
        f"{head} iteration {step:8d}/{total:8d} | consumed samples: {64 * step:12d} | elapsed time per iteration (ms): "
        f"{milliseconds:.1f} | learning rate: 5.000000E-06 | global batch size:    64 | loss: {loss} | "
        "loss scale: 1.0 | grad norm: 3.214 | number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    )


def megatron(steps=range(1, 301), **options):
    return "".join(iteration(step, 600 + step + random.Random(step).random() * 9, **options) for step in steps)


@pytest.fixture
def read(tmp_path):
    def report(content, *arguments, **options):
        path = tmp_path / "train.log"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return trainnb.throughput(path, *arguments, **options)

    return report


@pytest.fixture(scope="module")
def logs(shared):
    return shared / "data" / "logs"


# Real logs


@pytest.mark.parametrize(
    ("name", "first", "last", "batch", "tokens_a_sample"),
    [
        ("megatron_2021_gpt2.log", 11, 200, 4, 1024),
        ("megatron_core_2026_moe.log", 92, 111, 64, None),
        ("megatron_deepspeed_pdsh.log", 3, 20, 8, 2048),
        ("mindspeed_llm_fsdp2.log", 1391, 1550, 32, 4096),
        ("failed_time_limit.log", 11, 60, 4, None),
    ],
)
def test_real_megatron_logs(logs, name, first, last, batch, tokens_a_sample):
    lines = [line for line in (logs / name).read_text().splitlines() if "(ms): " in line and "| consumed" in line]
    steps = [int(line.split("iteration")[1].split("/")[0]) for line in lines]
    times = [float(line.split("(ms): ")[1].split()[0]) / 1000 for line in lines]
    steady = [time for step, time in zip(steps, times, strict=True) if step >= first]
    report = trainnb.throughput(logs / name)
    assert (report.format, report.first_step, report.last_step) == ("megatron", first, last)
    assert list(report.table["step"]) == steps
    assert report.step_seconds == pytest.approx(statistics.mean(steady))
    assert report.median_step_seconds == pytest.approx(statistics.median(steady))
    assert report.p95_step_seconds == pytest.approx(statistics.quantiles(steady, n=20, method="inclusive")[-1])
    assert report.samples_per_second == pytest.approx(batch / statistics.mean(steady))
    assert report.tokens_per_second == pytest.approx(tokens_a_sample and tokens_a_sample * report.samples_per_second)
    assert report.stalls == ([1510] if "mindspeed" in name else [])


def test_real_deepspeed_log(logs):
    text = (logs / "deepspeed_chat_sft.log").read_text()
    stamps = {int(step): datetime.fromisoformat(at) for at, step in re.findall(r"\[(.{23})\].*\] step=(\d+),", text)}
    report = trainnb.throughput(logs / "deepspeed_chat_sft.log")
    assert (report.format, report.stalls) == ("deepspeed", [470, 930, 1390])  # It evaluates every 460 steps.
    assert report.step_seconds == pytest.approx((stamps[1770] - stamps[10]).total_seconds() / 1760)
    assert report.samples_per_second == pytest.approx(float(re.findall(r"AvgSamplesPerSec=([\d.]+)", text)[-1]), 1e-3)
    given_batch = trainnb.throughput(logs / "deepspeed_chat_sft.log", "11:460", global_batch_size=128)
    assert given_batch.samples_per_second == pytest.approx(128 * 450 / (stamps[460] - stamps[10]).total_seconds())


def test_real_dllogger_logs(logs):
    path = logs / "dllogger_bert_pretraining.json"
    records = [json.loads(line[5:]) for line in path.read_text().splitlines()]
    elapsed = {record["step"][1]: float(record["elapsedtime"]) for record in records if "step_loss" in record["data"]}
    whole, late = trainnb.throughput(path), trainnb.throughput(path, "1517:1562")
    assert whole.step_seconds == pytest.approx((elapsed[1562] - elapsed[0]) / 1562, 2e-3)
    assert whole.samples_per_second == records[-1]["data"]["training_sequences_per_second"]
    assert late.step_seconds == pytest.approx((elapsed[1562] - elapsed[1516]) / 46)
    assert late.samples_per_second is None and "no global batch size" in late.notes[0]

    text = trainnb.throughput(logs / "dllogger_text_bert_squad.log", global_batch_size=640)
    assert (text.format, list(text.table["step"])) == ("dllogger_text", [1, 51, 101])
    assert text.samples_per_second == pytest.approx(640 * 100 / (63.933743 - 26.759475))


def test_real_mlperf_log(logs):
    path = logs / "srun_labelled_mlperf_bert.log"
    found = re.findall(r"'global_steps': (\d+), 'samples_trained': (\d+).*'timestamp': ([\d.]+)", path.read_text())
    (_, _, start), (steps, samples, end) = [line for line in found if line[0] == "0"][-1], found[-1]
    assert trainnb.throughput(path).first_step == 3  # Step 2 takes twice the usual time.
    report = trainnb.throughput(path, "1:")
    assert (report.format, report.steps, report.failure) == ("mlperf", int(steps), None)
    assert report.samples_per_second == pytest.approx(int(samples) / (float(end) - float(start)))


def test_real_logs_without_times_say_so(logs):
    history = json.loads((logs / "hf_trainer_state.json").read_text())["log_history"]
    rows = csv.DictReader((logs / "lightning_metrics.csv").read_text().splitlines())
    for name, losses in [
        ("hf_trainer_state.json", [entry["loss"] for entry in history if "loss" in entry]),
        ("lightning_metrics.csv", [float(row["train_loss_step"]) for row in rows]),
    ]:
        report = trainnb.throughput(logs / name, global_batch_size=32)
        assert list(report.table["loss"]) == losses
        assert (report.step_seconds, report.samples_per_second) == (None, None)
        assert "no time in the log" in repr(report)


def test_real_failures_and_plots(logs):
    reports = {path.name: trainnb.throughput(path) for path in logs.iterdir()}
    assert len(reports) == 13
    assert {name: (one.failure.kind, one.failure.line) for name, one in reports.items() if one.failure} == {
        "failed_cuda_oom.log": ("out_of_memory", 103),
        "failed_nccl_timeout.log": ("exception", 81),
        "failed_time_limit.log": ("time_limit", 359),
        "megatron_2021_gpt2.log": ("cancelled", 212),
    }
    assert reports["failed_cuda_oom.log"].failure.earlier.line == 15
    panels = {name: len(report.plot().axes) for name, report in reports.items()}
    assert (panels["megatron_2021_gpt2.log"], panels["lightning_metrics.csv"], panels["failed_cuda_oom.log"]) == (
        3,
        1,
        0,
    )


# The original script's formula


def test_the_range_equals_the_original_formula_and_is_right_where_that_is_wrong(tmp_path, shared):
    script = next((shared / "seeds").glob("004_*")).read_text().splitlines()[-3:]
    (tmp_path / "logs").mkdir()
    path, figures = tmp_path / "logs" / "train_x.log", {}
    for stamp in (True, False):
        path.write_text(megatron(stamp=stamp))
        said = subprocess.check_output(
            ["bash", "-c", "\n".join(["GBS=64 logfile=x", *script])], cwd=tmp_path, text=True
        )
        ours = json.loads(command("trainnb", "throughput", path, "--steps", "151:200", "--json", check=True).stdout)
        figures[stamp] = [float(value) for value in re.findall(r"[\d.]+", said)], ours
    (milliseconds, rate), ours = figures[True]
    assert (ours["steps"], round(1000 * ours["step_seconds"], 1), ours["failure"]) == (50, milliseconds, None)
    assert ours["samples_per_second"] == pytest.approx(rate, rel=1e-4)  # The script rounds to 0.1 ms first.
    assert figures[False] == ([64, 1000], ours)


# Logs as they arrive


def each_line(text, form):
    return "".join(form.format(line) for line in text.splitlines())


@pytest.mark.parametrize(
    "dress",
    [
        lambda text: each_line(text, " 12: {}\n"),
        lambda text: each_line(text, "node-1: [default7]:\x1b[32m{}\x1b[0m\r\n"),
        lambda text: each_line(text, "\r 5%|#   | 1/20 [00:01<00:19,  1.00it/s]{}\n"),
        lambda text: each_line(text, "0: {0}\n1: {0}\n2: {0}\n"),
        lambda text: each_line(text, "{}\ntime (ms) | forward: 1.0 | backward: 2.0\n"),
        lambda text: text.replace("| loss scale", "| MoE loss: 9.0 | loss scale", 170),
        lambda text: "".join(iteration(step, 9999) for step in range(1, 181)) + text,
        lambda text: text + megatron(range(1, 121)),
        lambda text: text + iteration(301)[:118],
        lambda text: "\0" * 5000 + text,
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text[:9000].encode()) + gzip.compress(text[9000:].encode()),
        lambda text: gzip.compress(text.encode())[:-20],
    ],
)
def test_the_figures_do_not_depend_on_how_a_log_is_dressed(read, dress, monkeypatch):
    expected = read(megatron(), "151:200")
    monkeypatch.setattr(scan, "BLOCK_BYTES", 8192)
    report = read(dress(megatron()), "151:200")
    assert (report.steps, report.failure) == (50, None)
    assert (report.step_seconds, report.samples_per_second) == (expected.step_seconds, expected.samples_per_second)
    assert set(report.table["loss"]) == {0.2104}


def test_reading_lines_together_equals_reading_them_one_by_one():
    text = re.sub(
        r"samples: +(\d+) \|", r"samples: \1 | consumed tokens: \g<1>00 |", megatron([*range(9, 99), *range(50, 80)])
    )
    block, together, singly = scan.Block(each_line(text, "{0}\n{0}\n").encode()), Megatron(), Megatron()
    for part in (scan.Block(block.data[: block.data.index(b"\n", 20_000) + 1]), block):
        together.feed(part)
        for line, _, piece in part.marked(Megatron.markers):
            singly.read(line, piece)
    np.testing.assert_equal(together.rows.columns(), singly.rows.columns())


def test_a_line_every_ten_steps(read):
    report = read("".join(iteration(step, step) for step in range(10, 251, 10)), "151:200")
    assert (report.steps, report.first_step, report.last_step) == (50, 151, 200)
    assert (report.step_seconds, report.remaining_seconds) == pytest.approx((0.18, 50 * 0.18))


def test_what_was_passed_over_is_noted(read):
    report = read(
        megatron(range(1, 21)) + megatron(range(11, 31), loss="3") + iteration(31)[:118], "25:40", global_batch_size=8
    )
    for words in ("damaged line(s) were skipped, from line 41", "go back at line 21", "only partly", "the log says 64"):
        assert words in repr(report)


def test_the_real_trainer(tmp_path, tiny_bert, read):
    import torch
    from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

    rows = [{"input_ids": torch.tensor([2, 5 + row % 9, 3]), "labels": row % 2} for row in range(48)]
    options = {"logging_steps": 4, "eval_strategy": "steps", "eval_steps": 8, "max_steps": 12, "use_cpu": True}
    arguments = TrainingArguments(tmp_path / "out", report_to=[], disable_tqdm=False, **options)
    model = AutoModelForSequenceClassification.from_pretrained(tiny_bert)
    with open(tmp_path / "console", "w") as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.stdout", file)
        patch.setattr("sys.stderr", file)
        trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        totals = trainer.train().metrics
    trainer.save_state()
    state, console = trainnb.throughput(tmp_path / "out"), trainnb.throughput(tmp_path / "console")
    assert (state.format, console.format, console.total_steps) == ("trainer_state", "trainer_console", 12)
    assert list(state.table["step"]) == list(console.table["step"]) == [4, 8, 12]
    assert list(console.table["loss"]) == pytest.approx(list(state.table["loss"]), rel=1e-3)
    assert (state.samples_per_second, state.step_seconds) == (
        totals["train_samples_per_second"],
        totals["train_runtime"] / 12,
    )
    assert console.step_seconds > 0
    entries = "".join(f"{entry}\n" for entry in re.findall(r"\{'loss.*?\}", (tmp_path / "console").read_text()))
    assert list(read(entries, log_every=4).table["step"]) == [4, 8, 12]
    assert "no step numbers" in repr(read(entries))


CANCELLED = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 10:00 DUE TO TIME LIMIT ***\n"


@pytest.mark.parametrize(("between", "hours"), [("", 10), (CANCELLED, 0.02)])
def test_time_in_the_queue_is_not_training(read, between, hours):
    def lines(steps, delay):
        stamps = ((step, datetime.fromtimestamp(1e9 + step + delay)) for step in steps)
        return "".join(f"[{stamp}] step={step}, skipped=0, lr=[1e-05]\n" for step, stamp in stamps)

    report = read(lines(range(10, 301, 10), 0) + between + lines(range(310, 601, 10), 3600 * hours))
    assert (report.step_seconds, report.failure) == (1, None) and "before step 310 spans a restart" in repr(report)


@pytest.mark.parametrize(("between", "first"), [("", 41), (CANCELLED, 61)])
def test_the_steady_state_leaves_out_the_warm_up_of_a_restart(read, between, first):
    before, after = ("".join(iteration(step, 500) for step in steps) for steps in (range(1, 61), range(first + 1, 99)))
    text = before + between + iteration(first, 90_000) + after
    assert read(text).step_seconds == 0.5 and read(text, "1:98").step_seconds > 1


def bars(first, last, total):
    """What the Trainer prints at 2 s a step, with an entry every 50."""
    text = ""
    for step in range(first, last + 1):
        minutes, seconds = divmod(2 * (step - first + 1), 60)
        bar = f"\r 10%|# | {step}/{total} [{minutes:02}:{seconds:02}<01:00,  2.00s/it]"
        text += bar + (f"\r  \r{{'loss': '{99 / step:.4g}', 'epoch': '0.1'}}\n{bar}" if step % 50 == 0 else "")
    return text + "\n"


BANNER = "  Total train batch size (w. parallel, distributed & accumulation) = 1,024\n"
CAUGHT = "Traceback (most recent call last):\n  File\nOSError: upload failed\n"


@pytest.mark.parametrize(
    ("text", "last", "rate"),
    [
        ("\r98%|#| 4900/5000 [00:04<00:00, 1000.00it/s]\n" + bars(1, 100, 100), 100, None),
        (bars(1, 120, 300) + CANCELLED + bars(101, 600, 600), 600, None),
        (BANNER + bars(1, 300, 300) + BANNER + bars(1, 200, 200), 200, 512),
        (BANNER + bars(1, 30, 1000), 30, 512),
        (bars(1, 55, 1000) + CAUGHT + bars(56, 90, 1000), 90, None),
    ],
    ids=["another bar first", "resumed for longer", "two trainings", "no entry yet", "an error outlived"],
)
def test_the_trainer_s_bar(read, text, last, rate):
    report = read(text)
    assert (report.last_step, report.step_seconds, report.samples_per_second, report.failure) == (last, 2, rate, None)


def test_lightning_s_other_rows_and_columns(read):
    report = read("step,train_loss,val_loss,time\n10,3,,0.50\n20,2,,0.51\n30,1,,0.52\n0,,2.5,\n")
    assert (list(report.table["step"]), report.step_seconds) == ([10, 20, 30], None)


def test_mlperf_events_alone(read):
    def event(key, seconds, value=None, **metadata):
        return f":::MLLOG {json.dumps({'time_ms': 1000 * seconds, 'key': key, 'value': value, 'metadata': metadata})}\n"

    evaluations = [event("eval_accuracy", 50 * turn, 0.5, samples_count=3200 * turn) for turn in (1, 2, 3)]
    report = read(event("global_batch_size", 0, 32) + event("run_start", 0) + "".join(evaluations))
    assert (report.format, report.step_seconds, report.samples_per_second) == ("mlperf", 0.5, 64)


def test_comparison(tmp_path):
    paths = [tmp_path / "<one>.log", tmp_path / "four.log"]
    for path, devices, milliseconds in zip(paths, (8, 32), (900, 300), strict=True):
        path.write_text(f"  world_size ........ {devices}\n" + "".join(iteration(k, milliseconds) for k in range(1, 9)))
    answer = command("trainnb", "throughput", *paths, "--json", "--plot", tmp_path / "both.png", check=True)
    runs = json.loads(answer.stdout)["runs"]
    assert (runs[1]["speedup"], runs[1]["scaling_efficiency"]) == pytest.approx((3, 0.75))
    assert (tmp_path / "both.png").read_bytes().startswith(b"\x89PNG")
    assert "&lt;one&gt;.log" in trainnb.throughput(paths)._repr_html_()


# Bad input


@pytest.mark.parametrize(
    ("content", "steps", "words"),
    [
        (b"", None, "is empty"),
        (b" \n\n", None, "is empty"),
        (random.Random(0).randbytes(5000), None, "binary file"),
        (bytes(100), None, "binary file"),
        ("hello\nworld\n", None, "it begins with 'hello'"),
        ('{"log_history": [\n{"step": 1,', None, "line 2: the Trainer's state is damaged"),
        ("step,loss\n1,2.0\n2,high\n", None, "line 3"),
        ("DLL 2026-01-15 10:00:00.0 - PARAMETER SEED : 1\n", None, "no training step yet"),
        (megatron(range(1, 21)), "151:200", "from 1 to 20, and none in 151:200"),
        (megatron(range(1, 21)), "many", "not a range"),
    ],
    ids=range(10),
)
def test_bad_input_says_what_was_found(read, content, steps, words):
    with pytest.raises(trainnb.TrainnbError, match=re.escape(words)):
        read(content, steps)


def test_a_missing_file_and_a_strange_folder(tmp_path):
    for path, words in ((tmp_path / "absent", "No such file"), (tmp_path, "it holds nothing")):
        with pytest.raises(trainnb.TrainnbError, match=words):
            trainnb.throughput(path)


SAMPLES = [
    "  seq_length ....... 8\n" + megatron(range(1, 25)) + "Traceback (most recent call last):\n  File\nKeyError: 1\n",
    "".join(
        "DLLL " + json.dumps({"timestamp": f"{k}.5", "type": "LOG", "step": [0, k], "data": {"loss": 1}}) + "\n"
        for k in range(9)
    ),
    "".join(f"DLL 2026-01-15 10:00:0{k}.0 - Epoch: 0 Iteration: {k}  loss : 5.9  lr : 0.1 \n" for k in range(9)),
    ':::MLLOG {"time_ms": 1, "key": "global_batch_size", "value": 8, "metadata": {}}\n'
    + "".join(
        f"0: {dict(training_steps=k, step_loss=1.5, samples_trained=8 * k, timestamp=k / 2)}\n" for k in range(9)
    ),
    "".join(
        f"[2026-01-15 10:00:0{k},000] step={k}, skipped=0, lr=[1e-05]\nglobal_step={k}, CurrSamplesPerSec=171.4, M\n"
        for k in range(9)
    ),
    "".join(f"{{'loss': '1.5', 'epoch': '0.{k}'}}\n\r{k}0%|#| {k}/9 [00:0{k}<01:00,  2.90s/it]\r" for k in range(9)),
    json.dumps({"max_steps": 9, "log_history": [{"step": 1, "loss": 1}, {"step": 9, "train_runtime": 2}]}, indent=1),
    "epoch,step,train_loss,val_loss\n" + "".join(f"0,{k},1.5,\n" for k in range(9)),
    "".join(json.dumps({"step": k, "loss": 1.5, "step_seconds": 0.5, "samples": 8}) + "\n" for k in range(9)),
]
JUNK = [b"", b"\n", b"\r", b"\0", b"\xff", b"\x1b[", b"|", b'"', b"-", b"0", b"nan", b"e999", b"9" * 400, b"[" * 3000]
EDITS = st.tuples(st.floats(0, 1), st.sampled_from([0, 1, 3, 40, 10**6]), st.sampled_from(JUNK) | st.binary(max_size=9))


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.filterwarnings("error")
@settings(max_examples=1500, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(SAMPLES), st.lists(EDITS, max_size=6), st.sampled_from([None, "3:7"]), st.booleans())
def test_a_damaged_log_gives_figures_or_a_message(read, sample, edits, steps, compressed):
    content = sample.encode()
    for place, length, junk in edits:
        start = int(place * len(content))
        content = content[:start] + junk + content[start + length :]
    try:
        report = read(gzip.compress(content)[: len(content) // 3] if compressed and edits else content, steps)
    except trainnb.TrainnbError:
        assert edits or steps
        return
    assert repr(report) and json.dumps(report.as_dict(), allow_nan=False)
    assert (np.diff(report.log.columns["step"]) > 0).all()
    for figure in (report.step_seconds, report.samples_per_second, report.tokens_per_second):
        assert figure is None or 0 < figure < math.inf
