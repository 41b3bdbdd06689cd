"""trainnb as a user installs it: outside the checkout, with only the base requirements.

Nothing is downloaded. The new environment gets links to just those packages of this one that the wheel asks for.
"""

import json
import os
import shlex
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from helpers import REPOSITORY, updates
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

pytestmark = pytest.mark.slow

PIP = (sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check")


def run(*command, cwd=None, **variables):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PATH": os.defpath, **variables}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def contents(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}


def requirements(distribution, extras=()):
    declared = map(Requirement, distribution.requires or ())
    return [one for one in declared if not one.marker or any(one.marker.evaluate({"extra": e}) for e in ("", *extras))]


def declared_by(wheel):
    return metadata.PathDistribution(next(path for path in zipfile.Path(wheel).iterdir() if "dist-info" in path.name))


def make_environment(folder, wanted, without=()):
    """A virtual environment with `wanted` and what they need, and nothing else. Gives its Python."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    pending, seen = list(wanted), set()
    while pending:
        requirement = pending.pop()
        key = (canonicalize_name(requirement.name), *requirement.extras)
        if key in seen or key[0] in without:
            continue
        seen.add(key)
        found = metadata.distribution(requirement.name)
        pending += requirements(found, requirement.extras)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).is_symlink():
                (packages / top).symlink_to(found.locate_file(top))
    return folder / "bin/python"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of its own, with the files here that git does not ignore."""
    folder = tmp_path_factory.mktemp("clone")
    git = ("git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    run(*git, "init")
    run(*git, "--work-tree", REPOSITORY, "add", "--all")
    run(*git, "commit", "--no-verify", "--message", "Everything")
    run(*git, "checkout", ".")
    return folder


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    """Built from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, clone)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def base(wheel, tmp_path_factory):
    """The `bin` of an environment with the wheel and no extra. It is never activated."""
    python = make_environment(tmp_path_factory.mktemp("base"), requirements(declared_by(wheel)))
    run(*PIP, "--python", python, "install", "--no-index", "--no-compile", wheel)
    return python.parent


def test_the_wheel_holds_the_package_and_the_recipes_as_they_are(wheel, clone):
    tracked = run("git", "ls-files", "-z", "trainnb", "recipes", cwd=clone).split("\0")[:-1]
    expected = {f"trainnb/{name.removeprefix('trainnb/')}": (clone / name).read_bytes() for name in tracked}
    shipped = contents(wheel)
    assert shipped.keys() == expected.keys()
    assert [name for name in expected if shipped[name] != expected[name]] == []


def test_git_gives_the_same_wheel(wheel, clone, tmp_path):
    run(*PIP, "wheel", "--no-index", "--no-deps", "--no-build-isolation", f"git+file://{clone}", cwd=tmp_path)
    assert contents(tmp_path / wheel.name).keys() == contents(wheel).keys()


def test_a_new_recipe_trains_on_the_embedded_sample(base, tiny_bert, tmp_path):
    run(base / "trainnb", "new", "tnews", cwd=tmp_path)
    parameters = ("-p", "model", tiny_bert, "-p", "max_steps", 2, "-p", "run_dir", "run", "-p", "processes", 1)
    run(base / "python", "-m", "papermill", "tnews.ipynb", "report.ipynb", *parameters, cwd=tmp_path)
    assert [record["step"] for record in updates(tmp_path / "run")] == [1, 2]
    assert json.loads((tmp_path / "run/status.json").read_text())["state"] == "finished"


@pytest.mark.parametrize(
    ("extra", "job"), [("deepspeed", ["bert-tiny", "-p", "zero_stage", "2"]), ("speech", ["ebranchformer-tiny"])]
)
def test_a_missing_extra_is_named_with_the_command_that_installs_it(extra, job, base, wheel, tmp_path):
    env = {"PATH": os.defpath, "TRAINNB_CACHE": str(tmp_path)}
    done = subprocess.run([base / "trainnb", "check", *job, "--json"], cwd=tmp_path, env=env, capture_output=True)
    assert done.returncode == 1, done.stderr
    message = next(found["message"] for found in json.loads(done.stdout)["findings"] if found["level"] == "error")
    python, *words = shlex.split(message.rpartition(": ")[2])
    needed = set(requirements(declared_by(wheel), [extra])) - set(requirements(declared_by(wheel)))
    assert f"[{extra}]" in message
    assert (Path(python).parent, words[:3]) == (base, ["-m", "pip", "install"])
    assert set(map(Requirement, words[3:])) == {Requirement(f"{one.name}{one.specifier}") for one in needed}


@pytest.mark.parametrize(("version", "too_old"), [("2.6.0a0+git1a2b3c4", False), ("2.5.1+hpu.1.19", True)])
def test_a_vendors_torch_stays_and_an_old_one_is_pointed_out(version, too_old, wheel, base, tmp_path):
    """To pip, 2.6.0a0 is less than 2.6."""
    python = make_environment(tmp_path / "env", requirements(declared_by(wheel), ["all"]), without={"torch"})
    vendor = tmp_path / f"vendor/torch-{version}.dist-info"
    vendor.mkdir(parents=True)
    (vendor / "METADATA").write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
    dry_run = ("install", "--no-index", "--dry-run", "--quiet", "--report", "-", f"{wheel}[all]")
    report = json.loads(run(*PIP, "--python", python, *dry_run, PYTHONPATH=str(vendor.parent)))
    assert [one["metadata"]["name"] for one in report["install"]] == ["trainnb"]

    checked = run(base / "trainnb", "check", "bert-tiny", cwd=tmp_path, PYTHONPATH=str(vendor.parent))
    assert (f"torch {version}" in checked) == too_old
