"""The program of each release keeps running, and uses all that the release's own docs/api.md lists."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from releases import HERE, RELEASES, IdleSlurm, extract


@pytest.fixture(scope="module", params=RELEASES, ids="release-{}".format)
def number(request):
    return request.param


@pytest.mark.slow
def test_the_program_runs(number, headlines, tiny_bert, tmp_path, monkeypatch):
    shutil.copytree(headlines, tmp_path / "headlines")
    shutil.copytree(tiny_bert, tmp_path / "bert")
    slurm = IdleSlurm(tmp_path / "slurm")
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ, PATH=slurm.path):
        # Not through runpy: multiprocessing would take the program for the main module, and run it in each warm worker.
        file = HERE / f"program_{number}.py"
        exec(compile(file.read_text(encoding="utf-8"), file, "exec"), {"__name__": "__main__"})
    assert slurm.submitted()


@pytest.fixture(scope="module")
def released(number, tmp_path_factory):
    return extract(number, tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="module")
def program(number):
    """The nodes of the programs of this release and the earlier ones, so that a later one need use only what is new."""
    trees = (ast.parse((HERE / f"program_{one}.py").read_text(encoding="utf-8")) for one in RELEASES if one <= number)
    return [node for tree in trees for node in ast.walk(tree)]


def section(page, heading):
    return page.read_text(encoding="utf-8").partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def table(page, heading):
    """What stands in backticks in each cell of the table under a heading."""
    rows = [line.split("|")[1:-1] for line in section(page, heading).splitlines() if line.startswith("|")][2:]
    assert rows
    return [[re.findall("`([^`]+)`", cell) for cell in row] for row in rows]


def texts(nodes):
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def calls(program, pattern):
    return [node for node in program if isinstance(node, ast.Call) and re.fullmatch(pattern, ast.unparse(node.func))]


def unused_arguments(made, kinds):
    """The ways to pass a parameter that none of the calls `made` takes. `kinds` are `inspect`'s, by name, in order."""
    keywords = {keyword.arg for call in made for keyword in call.keywords}
    positions = max((len(call.args) for call in made), default=0)
    if not made:
        yield "any call"
    for index, (name, kind) in enumerate(kinds.items()):
        if "POSITIONAL" in kind and index >= positions:
            yield f"{name} by position"
        if "KEYWORD" in kind and not (keywords - kinds.keys() if kind == "VAR_KEYWORD" else name in keywords):
            yield f"{name} by keyword"


_KINDS = """
import inspect, json, sys, trainnb
signatures = {name: inspect.signature(getattr(trainnb, name)).parameters for name in sys.argv[1:]}
kinds = {name: {one.name: one.kind.name for one in found.values()} for name, found in signatures.items()}
print(json.dumps([trainnb.__file__, kinds]))
"""


def test_it_uses_every_name_and_argument(program, released):
    listed = [spelled for (spelled,), _ in table(released / "docs/api.md", "Names")]
    used = {ast.unparse(node) for node in program if isinstance(node, ast.Attribute)}
    assert {f"trainnb.{spelled.partition('(')[0]}" for spelled in [*listed, "__version__"]} - used == set()
    callables = [spelled.partition("(")[0] for spelled in listed if "(" in spelled]
    file, kinds = json.loads(subprocess.check_output([sys.executable, "-c", _KINDS, *callables], cwd=released))
    assert file == str(released / "trainnb/__init__.py")
    unused = [
        (name, way) for name in kinds for way in unused_arguments(calls(program, rf"trainnb\.{name}"), kinds[name])
    ]
    assert unused == []


def test_it_uses_every_attribute(program, released):
    used, unused = {ast.unparse(node) for node in program if isinstance(node, ast.Attribute)}, []
    tasks = [node for node in program if isinstance(node, ast.ClassDef) and "CustomTask" in ast.unparse(node)]
    defined = {node.name for task in tasks for node in task.body if isinstance(node, ast.FunctionDef)}
    for (kind,), attributes in table(released / "docs/api.md", "Attributes"):
        own = kind == "CustomTask"
        variable = "self" if own else re.sub("(?<=.)([A-Z])", r"_\1", kind).lower()
        for spelled in attributes:
            name, is_method, parameters = spelled.partition("(")
            if not is_method:
                unused += [(kind, name)] * (f"{variable}.{name}" not in used)
            elif not (own and name in defined):
                kinds = {
                    one: "VAR_POSITIONAL" if star else "POSITIONAL_OR_KEYWORD"
                    for star, one in re.findall(r"(\*?)(\w+)", parameters)
                }
                owners = "|".join(task.name for task in tasks) if own else variable
                made = calls(program, rf"({owners})\.{name}")
                unused += [(kind, name, way) for way in unused_arguments(made, kinds)]
    assert unused == []


def test_it_uses_every_command_option_and_key(program, released):
    words, unused = {}, []
    for call in calls(program, "command"):
        name = texts(ast.walk(call.args[0]))[0]
        words.setdefault(name, set()).update(word for text in texts(ast.walk(call)) for word in text.split())
    nested = {"status.json", "status", "rows", "dropped"}  # Not keys of the document itself.
    figures = [key for keys, _ in table(released / "docs/analysis.md", "The figures") for key in keys]
    for (usage,), options, keys in table(released / "docs/api.md", "Commands"):
        name = usage.split()[0]
        wanted = {name, *options, *keys, *(figures if name == "throughput" else ())} - nested
        unused += [(name, word) for word in wanted - words.get(name, set())]
    assert unused == []
    assert {"--json", "rows", "dropped"} <= set(texts(program))


def test_it_uses_every_preset_recipe_parameter_and_variable(program, released):
    recipes, presets = list(released.glob("**/recipes/*.ipynb")), list(released.glob("**/presets/*.yaml"))
    cells = [cell for recipe in recipes for cell in json.loads(recipe.read_bytes())["cells"]]
    sources = ["".join(cell["source"]) for cell in cells if "parameters" in cell["metadata"].get("tags", ())]
    parameters = {name for source in sources for name in re.findall(r"(?m)^(\w+) =", source)}
    variables = re.findall(r"`(TRAINNB_\w+)`", section(released / "docs/api.md", "Names, files and variables"))
    assert presets and parameters and variables
    assert {*(file.stem for file in recipes + presets), *variables} - set(texts(program)) == set()
    assert parameters - set(texts(key for node in program if isinstance(node, ast.Dict) for key in node.keys)) == set()
