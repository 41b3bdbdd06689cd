# Every target sets up .venv first. On a machine with a vendor's torch, install by hand: see the README.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
PIP = .venv/bin/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo lab test test-fast test-all test-oldest test-newest lint export docs

demo: .venv/.installed
	.venv/bin/papermill recipes/classify.ipynb out.ipynb --no-progress-bar
	@echo "The report is out.ipynb; open it with 'make lab'. The run is under runs/."

lab: .venv/.installed
	.venv/bin/jupyter lab

# Two tests run at once, and threads that wait for each other on busy cores slow both down severalfold.
test: export OMP_NUM_THREADS = 1
# Without cached bytecode, each of a submitted job's processes compiles its snapshot of trainnb anew.
test: export PYTHONDONTWRITEBYTECODE =
# In its own process, without workers, nbdev-test spends minutes at exit collecting the shell of each notebook.
test: .venv/.installed
	.venv/bin/nbdev-test --n-workers 2 --pause 0
	.venv/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(TIER) $(ARGS)

# The marks are in pyproject.toml. With CI set, `make test` is `make test-all`.
test-fast: TIER = -m "not slow"
test-all: TIER = --all
test-fast test-all: test

test-oldest test-newest:
	PYTHON=$(PYTHON) tools/$@ $(ARGS)

lint: .venv/.installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	tools/check-exports
	.venv/bin/python tools/field_reference.py | diff -u docs/fields.md -

export: .venv/.installed
	.venv/bin/nbdev-clean
	.venv/bin/nbdev-clean --fname recipes
	.venv/bin/nbdev-clean --fname docs
	.venv/bin/nbdev-export
	.venv/bin/python tools/field_reference.py > docs/fields.md

docs: .venv/.installed
	tools/build-site

# DeepSpeed's installer needs torch to be there already. That of seqeval, which a test compares with, fails under an old
# pip unless it is isolated, so it is not among the `dev` requirements.
.venv/.installed: settings.ini constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable '.[all,dev]'
	$(PIP) --use-pep517 seqeval
	touch $@
