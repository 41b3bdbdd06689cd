"""docs/api.md says exactly what is public, and every stored format refuses a later version."""

import inspect
import json
import re
from importlib import import_module

import pytest
import typer
from helpers import REPOSITORY

import trainnb
from trainnb.cli.main import app
from trainnb.config.files import FORMAT_VERSION
from trainnb.rundir.checkpoints import commit, partial_folder
from trainnb.rundir.files import MODEL_NOTE, RunDir

HOMES = {
    "checks.report": "Check",
    "config.plan": "Plan",
    "common.errors": "Finding",
    "api.sweeps": "Sweep",
    "training.replay": "Replay",
    "analysis.range_test": "RangeTest",
    "analysis.throughput": "Comparison",
    "analysis.logs.diagnosis": "Failure",
    "importer.script": "ImportedScript",
    "importer.bash.text": "Unread",
    "widgets.editor.editor": "Editor",
    "widgets.runs": "Runs",
}
EVENTS = ("Event", "EvaluationEvent", "EndEvent")


def table(heading):
    """What stands in backticks in each cell of the table under a heading."""
    section = (REPOSITORY / "docs/api.md").read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")][2:]
    assert rows
    return [[re.findall("`([^`]+)`", cell) for cell in row] for row in rows]


def assert_parameters(function, spelled):
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    assert names == re.findall(r"\w+", spelled.partition("(")[2]), spelled


def test_the_names():
    listed = {spelled.partition("(")[0]: spelled for (spelled,), _ in table("Names")}
    assert listed.keys() == set(trainnb.__all__)
    for name, spelled in listed.items():
        if "(" in spelled:
            assert_parameters(getattr(trainnb, name), spelled)


def test_the_attributes():
    owners = {name: getattr(import_module(f"trainnb.{home}"), name) for home, name in HOMES.items()}
    owners |= {name: getattr(import_module("trainnb.hooks.events"), name) for name in EVENTS}
    owners |= {"Throughput": trainnb.throughput(None), "TrainnbError": trainnb.TrainnbError("")}
    for (kind,), attributes in table("Attributes"):
        owner = owners[kind] if kind in owners else getattr(trainnb, kind)
        for spelled in attributes:
            name = spelled.partition("(")[0]
            if "(" in spelled:
                assert_parameters(getattr(owner, name), spelled)
            elif not hasattr(owner, name):
                assigned = rf"self\.{name}(: [^=]+)? = "
                declared = [one for base in owner.__mro__ for one in inspect.get_annotations(base)]
                assert name in declared or re.search(assigned, inspect.getsource(owner.__init__))
        if kind == "Run":
            assert {name for name in dir(owner) if name[0] != "_"} == {one.partition("(")[0] for one in attributes}


def test_the_commands():
    listed = {usage.split()[0]: {*options, "--json"} for (usage,), options, _ in table("Commands")}
    assert listed == {
        name: {min(one.opts, key=len) for one in command.params if one.opts[0].startswith("-")}
        for name, command in typer.main.get_command(app).commands.items()
    }


@pytest.mark.parametrize("what", ["job", "profile", "status", "config", "checkpoint", "model"])
def test_a_later_format_is_refused(what, tmp_path):
    from trainnb.cluster.site.files import load_profile, make_profile, save_profile

    run, site = RunDir(tmp_path), tmp_path / "site.yaml"
    trainnb.save_job(trainnb.preset("tnews"), run.config)
    run.update_status(state="stopped")
    save_profile(make_profile({"partition": "gpu"}), site)
    partial_folder(run.checkpoints, "step-00000001").mkdir(parents=True)
    checkpoint = commit(run.checkpoints, "step-00000001", {"progress": {"step": 1}})
    run.model.mkdir()
    (run.model / MODEL_NOTE).write_text(json.dumps({"format_version": FORMAT_VERSION, "task": "classify"}))
    file, read = {
        "job": (run.config, lambda: trainnb.load_job(run.config)),
        "profile": (site, lambda: load_profile(site)),
        "status": (run.status, lambda: trainnb.Run(tmp_path)),
        "config": (run.config, lambda: trainnb.Run(tmp_path)),
        "checkpoint": (checkpoint.path / "state.json", lambda: trainnb.Run(tmp_path).checkpoints),
        "model": (run.model / MODEL_NOTE, lambda: trainnb.load_model(tmp_path)),
    }[what]
    # A later version may have keys that this one does not know, and the version is what is to be named.
    quote = '"' if file.suffix == ".json" else ""
    later = f"{quote}novelty{quote}: 1{',' if quote else ''}\n{quote}format_version{quote}: {FORMAT_VERSION + 1}"
    text, count = re.subn(f"{quote}format_version{quote}: {FORMAT_VERSION}", later, file.read_text())
    assert count == 1
    file.write_text(text)
    with pytest.raises(trainnb.TrainnbError, match=f"^{re.escape(str(tmp_path))}.* newer than .* Upgrade trainnb"):
        read()
