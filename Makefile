# Every target sets up .venv first. On a machine with a vendor's torch, install by hand: see the README.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
PIP = .venv/bin/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo lab test lint export

demo: .venv/.base
	.venv/bin/papermill recipes/tnews.ipynb out.ipynb --no-progress-bar
	@echo "The report is out.ipynb; open it with 'make lab'. The run is under runs/."

lab: .venv/.all
	.venv/bin/jupyter lab

test: .venv/.all
	.venv/bin/nbdev-test --n-workers 0
	.venv/bin/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/.all
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	tools/check-exports

export: .venv/.all
	.venv/bin/nbdev-clean
	.venv/bin/nbdev-clean --fname recipes
	.venv/bin/nbdev-export

.venv/.base: settings.ini constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	$(PIP) --editable .
	touch $@

# DeepSpeed's installer needs torch to be there already.
.venv/.all: .venv/.base
	$(PIP) --editable '.[all,dev]'
	touch $@
