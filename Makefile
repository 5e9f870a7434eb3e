PYTHON ?= python3
BIN := .venv/bin
# The tested torch. To keep your own, install the package with pip instead: see the README.
INSTALL := $(BIN)/python -m pip install --quiet --constraint .ci/constraints.txt --editable

.PHONY: demo test lint

demo: .venv/.runtime
	$(BIN)/python scripts/generate.py --sparsity 0.7

test: .venv/.development
	$(BIN)/python -m pytest --quiet --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml .ci/constraints.txt | $(BIN)/python
	$(INSTALL) '.[cpu]'
	touch $@

.venv/.development: pyproject.toml .ci/constraints.txt | $(BIN)/python
	$(INSTALL) '.[cpu,test,lint]'
	touch $@ .venv/.runtime
