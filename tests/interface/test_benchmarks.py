"""The benchmarks are run by hand, so a rename in the library could break one unnoticed."""

import ast

import pytest
from helpers import REPOSITORY

FOLDER = REPOSITORY / "benchmarks"


@pytest.mark.parametrize("file", sorted(FOLDER.glob("*.py")), ids=lambda file: file.stem)
def test_what_a_benchmark_imports_is_there(file, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] in ("trainnb", "common"):
            names = [name.name for name in node.names]
            module = __import__(node.module, fromlist=names)  # As the statement does, this loads submodules too.
            assert [name for name in names if not hasattr(module, name)] == []
