"""A task in a package of its own, found through its entry point."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import assert_same_losses, command

import trainnb


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder into which pip has installed the toy package."""
    folder = tmp_path_factory.mktemp("toy")
    source = shutil.copytree(Path(__file__).with_name("toy_package"), folder / "source")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    return folder / "site"


def run_with(sites, *arguments, cwd):
    return command(*arguments, cwd=cwd, env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sites))})


@pytest.mark.slow
def test_it_trains_on_two_workers_as_on_one(installed, tmp_path):
    def run(*arguments):
        done = run_with([installed], *arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("trainnb", "new", "fit_line")
    given = ["-p", "overrides", "{task.slope: 2, device: cpu}"]
    run("papermill", "fit_line.ipynb", "out.ipynb", "-p", "run_dir", "two", "-p", "processes", 2, *given)
    run("trainnb", "submit", "fit_line", "--wait", "-p", "run_dir", "one", "-p", "processes", 1, *given)
    assert trainnb.Run(tmp_path / "two").summary["world_size"] == 2
    assert_same_losses(tmp_path / "two", tmp_path / "one")
    assert float(run("python", "-c", "import trainnb; print(trainnb.load_model('two')(10))")) == pytest.approx(21, 0.02)
    with pytest.raises(trainnb.TrainnbError, match="no task of kind 'line'.* needs that package installed"):
        trainnb.load_model(tmp_path / "two")


def offer(folder, entry_point):
    """The record of a distribution with one entry point."""
    (record := folder / "other-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: other\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(f"[trainnb.tasks]\n{entry_point}\n")
    return folder


@pytest.mark.parametrize(
    ("entry_point", "kind", "message"),
    [
        ("line = another_line", "line", "another_line and toy_task both offer the task 'line'"),
        ("broken = not_there.task", "broken", "needs not_there.task.settings, which cannot be imported"),
    ],
)
@pytest.mark.slow
def test_a_faulty_offer_is_named_and_harms_no_other_task(entry_point, kind, message, installed, tmp_path):
    sites = [installed, offer(tmp_path, entry_point)]
    (tmp_path / "job.yaml").write_text(f"task: {{kind: {kind}}}\nepochs: 1\n")
    found = json.loads(run_with(sites, "trainnb", "check", "job.yaml", "--json", cwd=tmp_path).stdout)
    assert message in found["findings"][0]["message"]
    assert run_with(sites, "trainnb", "new", "tnews", cwd=tmp_path).returncode == 0


def test_a_field_that_is_not_a_setting_is_named(tmp_path):
    (offer(tmp_path, "plain = plain_task") / "plain_task").mkdir()
    (tmp_path / "plain_task" / "settings.py").write_text(
        "from trainnb.config.fields import setting\n"
        "from trainnb.config.sections import TaskSettings\n"
        "class Settings(TaskSettings):\n"
        "    kind: str = setting('plain', 'The task.')\n"
        "    width: int = 8\n"
    )
    (tmp_path / "job.yaml").write_text("task: {kind: plain}\nepochs: 1\n")
    done = run_with([tmp_path], "trainnb", "check", "job.yaml", "--json", cwd=tmp_path)
    assert "width no role. In plain_task.settings, declare it with" in json.loads(done.stdout)["findings"][0]["message"]


def test_a_built_in_kind_cannot_be_taken_over(installed, tmp_path):
    code = "import trainnb; print(trainnb.preset('tnews').task.recipe, trainnb.preset('line').task.recipe)"
    done = run_with([installed, offer(tmp_path, "classify = toy_task")], "python", "-c", code, cwd=tmp_path)
    assert done.stdout == "classify fit_line\n", done.stderr
