PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick lint bench

demo: .venv/.installed
	$(BIN)/clearcbm demo

# Two processes, each with one thread for the numerical libraries. Many tests start an interpreter, which would compile
# the package again if PYTHONDONTWRITEBYTECODE is set.
test: .venv/.installed-dev
	$(BIN)/python -m compileall -q src
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The tests that need no torch, in an environment of their own, so that another Python is cheap to try.
test-quick: .venv-quick/.installed
	.venv-quick/bin/python --version
	.venv-quick/bin/python -m pytest --quick $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

.venv-quick/.installed: pyproject.toml
	$(PYTHON) -m venv --clear .venv-quick
	$(PYTHON) tests/quick_requirements.py > .venv-quick/requirements.txt
	.venv-quick/bin/python -m pip install --quiet --requirement .venv-quick/requirements.txt
	.venv-quick/bin/python -m pip install --quiet --no-deps --editable .
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@ .venv/.installed
