"""Parameters, YAML and data frames, as people give them."""

import io
import json
import re
from contextlib import redirect_stdout

import datasets
import pandas as pd
import pytest
import yaml
from helpers import assert_identical, read_lines
from hypothesis import given, settings
from hypothesis import strategies as st

import trainnb
from trainnb.cli.common import parse_parameters, target_job
from trainnb.cli.main import main
from trainnb.cluster.site.files import load_profile, make_profile
from trainnb.cluster.site.schema import Profile
from trainnb.common.yaml_files import dump_yaml, parse_yaml
from trainnb.config.fields import walk
from trainnb.config.registry import preset_files


def typed(preset, **parameters):
    return target_job(preset, parse_parameters([f"{name}={value}" for name, value in parameters.items()]))


@pytest.mark.parametrize(
    ("path", "text", "value"),
    [
        ("task.max_length", "64", 64),
        ("task.text_column", "007", "007"),
        ("task.text_column", "[body]", "[body]"),
        ("optimizer.betas", "[0.8, 0.9]", [0.8, 0.9]),
        ("optimizer.betas", "0.8,0.9", [0.8, 0.9]),
        ("optimizer.max_grad_norm", "None", None),
        ("splits.test", "test", ["test"]),
        ("activation_checkpointing", "True", True),
        ("architecture.hidden_size", "64", 64),
        ("architecture.layers", "[a, b]", ["a", "b"]),
        ("deepspeed.extra", "{steps_per_print: 5}", {"steps_per_print": 5}),
        ("later_phases", "[{max_steps: 3}]", [{"max_steps": 3}]),
        ("schedule", "{decay: cosine}", {"decay": "cosine"}),
    ],
)
def test_a_command_takes_any_field_as_text(path, text, value):
    expected = trainnb.preset("tnews", seed=1, overrides={path: value})
    assert typed("tnews", **{path: text, "overrides": "{seed: 1}"}) == expected
    if text[0] in "[{":
        assert trainnb.preset("tnews", seed=1, overrides=json.dumps({path: text})) == expected


def test_check_takes_dotted_names(headlines, tiny_bert):
    def findings(*arguments):
        with redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit):
            main(["check", "tnews", "--json", "-p", "data", str(headlines), "-p", "model", str(tiny_bert), *arguments])
        return [(one["field"], one["message"]) for one in json.loads(printed.getvalue())["findings"]][0]

    assert findings("-p", "task.max_length", "9999")[0] == "task.max_length"
    assert "Did you mean task.max_length" in findings("-p", "task.max_lenght", "64")[1]
    assert "Keep one" in findings("-p", "task.max_length", "64", "-p", "overrides", "{task.max_length: 32}")[1]


WRONG = ["many", "[1", -1, 0.5, 10**30, float("nan"), True, None, [], [1], [1, 2, 3], ["a", {}], {"a": 1}, {1: []}, ""]
PYDANTIC = (
    r"Field required|[Ii]nputs? (should|are)|a valid |Extra input|unable to|validation|[Tt]uple|Value error"
    r"|errors\.pydantic|constrained-|literal\[|function-|String should|another kind of value"
)


def messages(make, paths):
    for path in paths:
        for value in WRONG:
            try:
                make(path, value)
            except trainnb.TrainnbError as error:
                yield str(error).replace("splits.validation", "")


def test_no_message_has_pydantic_s_words():
    jobs = {job.task.kind: job for job in map(trainnb.preset, preset_files()) if not job.later_phases}
    found, seen = [], set()
    for job in jobs.values():
        paths = [path for path, _, _ in walk(job) if path.startswith("task.") or path not in seen]
        found += messages(lambda path, value, job=job: trainnb.change(job, {path: value}), paths)
        seen.update(paths)
    found += messages(lambda name, value: make_profile({name: value}), Profile.model_fields)
    assert len(found) > 1000
    assert sorted({message for message in found if re.search(PYDANTIC, message)}) == []


def test_a_job_says_how_to_change_it():
    with pytest.raises(trainnb.TrainnbError, match="trainnb.change"):
        trainnb.preset("tnews").optimizer.epsilon = 1e-6


def nested_aliases():
    levels = [f"&a{level} [{','.join([f'*a{level - 1}'] * 9)}]" for level in range(1, 9)]
    return f"[&a0 [x,x,x,x,x,x,x,x,x], {', '.join(levels)}]"


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (f"? {nested_aliases()}\n: 1", "expands to more than"),
        (f"architecture: {{a: {nested_aliases()}}}", "expands to more than"),
        ("? [[a]]\n: 1", "plain name|unhashable"),
        ("seed: !!int abc", "seed='abc': it should be a whole number"),
        ("seed: !!int [1]", "line 2"),
        ("task:\n\tmax_length: 64", "line 3: .* has a tab"),
        ("fast_path: !!bool maybe", "true or false"),
        ("model: !!timestamp {a: 1}", "line 2"),
        ("model: !!binary aGk=", "line 2: .* is a tag"),
        ("seed: " + "9" * 5000, "seed="),
        ("max_steps: 10.000", r"max_steps=10\.000: .* Did you mean 10000 or 10\?"),
        ("max_steps: 1.000.000", r"Did you mean 1000000\?"),
        ("max_steps: 10,000", r"Did you mean 10000\?"),
        ("eval_every: 2.500", r"Did you mean 2500\?"),
        ("later_phases: [{max_steps: 10.000}]", r"Did you mean 10000 or 10\?"),
        ("trace_steps: [1.000, 2.000]", r"Did you mean 1000 or 1\?"),
    ],
    ids=lambda text: text[:30],
)
def test_a_job_file_is_refused_with_the_cause(lines, message, tmp_path):
    (tmp_path / "job.yaml").write_text(f"preset: tnews\n{lines}\n")
    with pytest.raises(trainnb.TrainnbError, match=message):
        trainnb.load_job(tmp_path / "job.yaml")


def test_three_decimals_are_no_question_where_a_fraction_is_meant(tmp_path):
    lines = "preset: tnews\nepochs: 1.500\nmax_train_examples: 1e3\ndeepspeed.extra: {share: 1.000}\n"
    (tmp_path / "job.yaml").write_text(lines)
    job = trainnb.load_job(tmp_path / "job.yaml")
    assert (job.epochs, job.max_train_examples, job.deepspeed.extra) == (1.5, 1000, {"share": 1.0})
    assert type(job.epochs) is float
    trainnb.save_job(job, tmp_path / "again.yaml")
    assert trainnb.load_job(tmp_path / "again.yaml") == job


def test_a_profile_s_variables_stay_as_typed(tmp_path):
    (tmp_path / "site.yaml").write_text(
        "requeue: False\naccount: 0123\nenv: {A: True, B: false, C: +1, D: 1.10, E: 0x1F}"
    )
    site = load_profile(tmp_path / "site.yaml")
    assert (site.requeue, site.account) == (False, "0123")
    assert site.env == {"A": "True", "B": "false", "C": "+1", "D": "1.10", "E": "0x1F"}


@pytest.mark.parametrize(
    "line", ["A: *hunter2", "A: !hunter2", "A: hunter2\n  A: hunter2x", "A: 'hunter2", "A: [hunter2"]
)
def test_a_broken_file_s_values_are_not_quoted(line):
    with pytest.raises(trainnb.TrainnbError, match="site.yaml, line") as caught:
        parse_yaml(f"env:\n  {line}\n", "site.yaml")
    assert "hunter2" not in str(caught.value)


TEXT = st.text("019.eE+-_:xobyn~=<#, \n", max_size=6) | st.sampled_from(
    ["off", "True", "null", "2024-01-31", "0o17", "089"]
)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.dictionaries(TEXT, TEXT | st.integers() | st.floats(-1e30, 1e30) | st.booleans() | st.none(), max_size=4))
def test_what_is_written_reads_back_in_both_versions_of_yaml(values):
    assert repr(parse_yaml(dump_yaml(values), "file")) == repr(yaml.safe_load(dump_yaml(values))) == repr(values)


@pytest.fixture
def frames(headlines):
    return {name: pd.DataFrame(read_lines(headlines / f"{name}.json")) for name in ("train", "dev", "test")}


def test_frames_and_data_sets_are_the_same_run_as_their_files(frames, tiny_job):
    def run_dir(data):
        check = trainnb.check(trainnb.change(tiny_job(None), data=data))
        check.require()
        return check.run_dir.path

    sets = datasets.DatasetDict({name: datasets.Dataset.from_pandas(frame) for name, frame in frames.items()})
    assert run_dir(frames) == run_dir(sets) == run_dir(tiny_job(None).data)
    chosen = frames["train"].sample(30, random_state=0)
    assert run_dir(chosen) == run_dir(sets["train"].select(chosen.index)) != run_dir(frames["train"])
    assert run_dir(chosen.astype({"label": "category"})) == run_dir(chosen)


def test_a_data_set_keeps_the_names_of_its_classes(frames, tiny_job):
    dataset = datasets.Dataset.from_pandas(frames["train"].replace({"100": "sports"})).class_encode_column("label")
    assert "sports" in trainnb.preview(tiny_job(None, data=dataset))._repr_html_()


def test_a_frame_s_run_resumes_from_an_empty_cache(frames, tiny_job, tmp_path, monkeypatch):
    steady = {"schedule.decay": "none", "schedule.warmup_steps": 0}
    whole = trainnb.train(tiny_job(tmp_path / "whole", steady, max_steps=4))
    trainnb.train(tiny_job(tmp_path / "run", steady, max_steps=2, data=frames))
    monkeypatch.setenv("TRAINNB_CACHE", str(tmp_path / "cache"))
    job = tiny_job(tmp_path / "run", steady, max_steps=4, data={name: one.copy() for name, one in frames.items()})
    assert job.data.startswith(str(tmp_path / "cache"))
    assert_identical(trainnb.train(job), whole)


@pytest.mark.slow
def test_a_frame_can_be_submitted(frames, tiny_bert, tmp_path):
    (tmp_path / "site.yaml").write_text("scheduler: none")
    settings = dict(model=tiny_bert, max_steps=2, processes=1, cluster=tmp_path / "site.yaml", run_dir=tmp_path / "run")
    run = trainnb.submit("tnews", data=frames, **settings)
    assert run.wait(300)["state"] == "finished" and list(run.predictions["id"]) == list(frames["test"]["id"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda frame: frame[:0], "has no rows"),
        (lambda frame: pd.concat([frame, frame], axis=1), "two columns are called"),
        (lambda frame: {"../train": frame}, "plain names"),
        (lambda frame: datasets.Dataset.from_pandas(frame).to_iterable_dataset(), "streamed"),
        (lambda frame: datasets.Dataset.from_pandas(frame).with_transform(dict), "transform"),
    ],
)
def test_rows_that_cannot_be_stored_are_refused(make, message, frames):
    with pytest.raises(trainnb.TrainnbError, match=message):
        trainnb.preset("tnews", data=make(frames["train"]))


@pytest.mark.parametrize(
    ("lines", "message"),
    [("<<: {seed: 3}\nmax_steps: 6", "line 4: max_steps is set twice"), ("---\nseed: 2", "line 3: a second document")],
)
def test_a_job_file_that_says_two_things_is_refused(tmp_path, lines, message):
    (tmp_path / "job.yaml").write_text(f"task: {{kind: classify}}\nmax_steps: 5\n{lines}\n")
    with pytest.raises(trainnb.TrainnbError, match=message):
        trainnb.load_job(tmp_path / "job.yaml")


def test_a_list_in_round_brackets():
    assert trainnb.preset("tnews", overrides={"optimizer.betas": "(0.8, 0.9)"}).optimizer.betas == (0.8, 0.9)
