# Every target sets up .venv first. On a machine with a vendor's torch, install by hand: see the README.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
PIP = .venv/bin/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo lab test test-oldest lint export docs

demo: .venv/.installed
	.venv/bin/papermill recipes/tnews.ipynb out.ipynb --no-progress-bar
	@echo "The report is out.ipynb; open it with 'make lab'. The run is under runs/."

lab: .venv/.installed
	.venv/bin/jupyter lab

# In its own process, without workers, nbdev-test spends minutes at exit collecting the shell of each notebook.
# Two tests run at once, and threads that wait for each other on busy cores slow both down severalfold.
test: export OMP_NUM_THREADS = 1
test: .venv/.installed
	.venv/bin/python -m compileall -q trainnb  # Else, under PYTHONDONTWRITEBYTECODE, every worker compiles it anew.
	.venv/bin/nbdev-test --n-workers 2 --pause 0
	.venv/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-oldest:
	PYTHON=$(PYTHON) tools/test-oldest $(ARGS)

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

# DeepSpeed's installer needs torch to be there already.
.venv/.installed: settings.ini constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable '.[all,dev]'
	touch $@
