"""The manual is true: each fenced block of each page is run, or is accounted for here.

`manual.py` says how they are run. The tutorial runs under the real papermill in `test_widgets.py`.
"""

import re
import shlex
from configparser import ConfigParser
from textwrap import dedent

import pytest
import typer
import yaml
from helpers import REPOSITORY
from manual import PROGRAMS, Reader, write_models

from trainnb.cli.common import join_parameters
from trainnb.cli.main import app
from trainnb.cluster.site.files import make_profile
from trainnb.cluster.site.hostfile import parse_hosts

PAGES = {path.name: path for path in (REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md")))}
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


def target_exists(line):
    assert re.search(rf"^{line.split()[1]}:", (REPOSITORY / "Makefile").read_text(), re.MULTILINE)


def extras_exist(line):
    settings = ConfigParser(interpolation=None)
    settings.read(REPOSITORY / "settings.ini")
    assert not re.search(r"install ['\"]?trainnb(\[\S*\])?['\"]?( +[^@ ]|$)", line), "trainnb is on no index"
    for extras in re.findall(r"\[(.*?)\]", line):
        assert set(extras.split(",")) <= {*settings["extras"], "all"}


def script_has_the_options(line):
    source = (REPOSITORY / line.split()[1]).read_text()
    assert [option for option in re.findall(r" (--[\w-]+)", line) if f'"{option}"' not in source] == []


def is_in_the_toy_package(text):
    package = REPOSITORY / "tests/tasks/toy_package"
    assert any(text in (package / name).read_text() for name in ("pyproject.toml", "toy_task/settings.py"))


def arguments_parse(line):
    name, *arguments = join_parameters(shlex.split(line, comments=True)[1:])
    typer.main.get_command(app).commands[name].make_context(name, arguments)


# The commands that are not run: why not, and what is checked instead.
NOT_RUN = {
    r"make \w": ("installs, serves JupyterLab or runs these tests", target_exists),
    r"pip install ": ("downloads; test_install.py installs the wheel", extras_exist),
    r"python benchmarks/": ("a benchmark", script_has_the_options),
    r"trainnb doctor\b": ("its verdict is about the machine; test_doctor.py runs it", arguments_parse),
    r"trainnb (submit .* hpc\.yaml|fetch )": ("needs a remote cluster; test_remote.py has one", arguments_parse),
    r".*\bwandb sync ": ("uploads to Weights & Biases", None),
}

# The blocks that are neither commands nor whole examples: what they are, and what is checked instead.
NOT_CODE = {
    r"cli  widgets": ("a diagram, whose arrows import-linter enforces", None),
    r"\w+ slots=": ("a hostfile", lambda text: parse_hosts(text, "hostfile", 8)),
    r"\[project\.entry-points|class Settings\(": ("a piece of the toy task", is_in_the_toy_package),
    r"container:|login:": ("a site profile", lambda text: make_profile(yaml.safe_load(text))),
    r"path,(start,end,)?text": ("a manifest", None),
    r'"save_total_limit": ': ("two entries of a table in the source", lambda text: compile(f"{{{text}}}", "", "eval")),
}


def pieces(page):
    """Each Python example and each command of a page, and each block of another kind, with its language."""
    text = PAGES[page].read_text(encoding="utf-8")
    assert text.count("```") == 2 * len(FENCE.findall(text)), "A fence is not understood"
    for _, language, block in FENCE.findall(text):
        block = dedent(block)
        if language not in ("", "sh", "bash") or any(re.match(pattern, block) for pattern in NOT_CODE):
            yield language, block
        else:
            lines = block.replace("\\\n", " ").splitlines()
            yield from (("sh", line) for line in lines if line.strip() and not line.startswith("#"))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("models"))


@pytest.mark.slow
@pytest.mark.parametrize("page", [name for name, path in PAGES.items() if "```" in path.read_text(encoding="utf-8")])
def test_a_reader_can_follow(page, models, tmp_path, monkeypatch):
    for folder in (REPOSITORY / "recipes", REPOSITORY / "docs", *models.iterdir()):
        (tmp_path / folder.name).symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    reader = Reader(page, monkeypatch)
    for language, text in pieces(page):
        print(f"{page}: {text}")
        if excuses := [excuse for pattern, excuse in (NOT_RUN | NOT_CODE).items() if re.match(pattern, text)]:
            _, check = excuses[0]
            if check:
                check(text)
        elif language == "python":
            reader.python(text)
        else:
            assert language == "sh" and text.split()[0] in PROGRAMS, f"Neither run nor accounted for: {text}"
            reader.command(text)


def test_no_excuse_has_outlived_its_block():
    texts = [text for page in PAGES for _, text in pieces(page)]
    assert [pattern for pattern in NOT_RUN | NOT_CODE if not any(re.match(pattern, text) for text in texts)] == []


def headings(path):
    titles = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    broken = []
    for name, page in PAGES.items():
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", FENCE.sub("", page.read_text(encoding="utf-8"))):
            target = page.parent / file if file else page
            if not target.exists() or anchor and anchor not in headings(target):
                broken.append(f"{name}: {file}#{anchor}")
    assert broken == []
