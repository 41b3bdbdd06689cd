"""The notebooks can be read: short cells, small and clean outputs, links that lead somewhere, and a way in."""

import json
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
NBS = ROOT / "nbs"
NOTEBOOKS = {
    path: json.loads(path.read_text())["cells"]
    for path in sorted(NBS.rglob("*.ipynb"))
    if ".ipynb_checkpoints" not in path.parts
}
LOCAL_PATH = re.compile(r"(?<![\w.])/(?:tmp|root|work|var/folders|home/(?!me\b))|site-packages|\.venv")


def outputs(path):
    return [output for cell in NOTEBOOKS[path] for output in cell.get("outputs", [])]


def links(text, folder):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", re.sub(r"```.*?```", "", text, flags=re.S))
    return [(folder / target).resolve() for target in targets]


def prose(path):
    return "\n".join("".join(cell["source"]) for cell in NOTEBOOKS[path] if cell["cell_type"] == "markdown")


def named(paths):
    return [str(path.relative_to(ROOT)) for path in paths]


def test_no_cell_is_over_eighty_lines():
    long = [path for path, cells in NOTEBOOKS.items() if any(len(cell["source"]) > 80 for cell in cells)]
    assert named(long) == []


def test_every_link_leads_to_a_file():
    targets = [(path, target) for path in NOTEBOOKS for target in links(prose(path), path.parent)]
    assert len(targets) > 100
    assert [named(pair) for pair in targets if not pair[1].exists()] == []


def is_unclean(output):
    texts = [output.get("text", []), *(value for kind, value in output.get("data", {}).items() if kind != "image/png")]
    failed = output["output_type"] == "error" or output.get("name") == "stderr"
    return failed or any(LOCAL_PATH.search("".join(text)) for text in texts)


def test_outputs_are_small_and_hold_no_error_or_local_path():
    assert named(path for path in NOTEBOOKS if len(json.dumps(outputs(path))) > 100_000) == []
    assert named(path for path in NOTEBOOKS if any(map(is_unclean, outputs(path)))) == []


@pytest.fixture(scope="module")
def reading_order():
    return links(prose(NBS / "index.ipynb").partition("## Reading order")[2], NBS)


def test_the_reading_order_introduces_every_folder(reading_order):
    folders = {NBS / path.relative_to(NBS).parts[0] for path in NOTEBOOKS if path.parent != NBS}
    assert named(folder for folder in folders if folder / "index.ipynb" not in reading_order) == []


def test_the_core_notebooks_show_an_output_and_link_onwards(reading_order):
    core = [path for path in reading_order if path in NOTEBOOKS and path.name != "index.ipynb"]
    assert len(core) >= 40
    assert named(path for path in core if not (outputs(path) and links(prose(path), path.parent))) == []
