PYTHON ?= python3
# Which torch goes into a new .venv, for instance TORCH=torch==2.13.0
TORCH ?= torch>=2.11
BIN := .venv/bin

.PHONY: demo test test-all test-wheel lint docs audit bench

demo: .venv/installed
	$(BIN)/python modeling/demo.py

test: lint
	$(BIN)/pytest -n auto --maxprocesses 14 --dist loadgroup

test-all: lint
	$(BIN)/pytest -n auto --maxprocesses 14 --dist loadgroup --thorough

test-wheel:
	PYTHON='$(PYTHON)' tests/wheel/check.sh '$(TORCH)'

lint: .venv/installed
	$(BIN)/ruff check .
	./format.sh --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/mkdocs build

audit: .venv/installed
	$(BIN)/pip install -q pip-audit
	$(BIN)/pip list --format freeze --exclude-editable | sed 's/+.*//' > .venv/audited.txt
	$(BIN)/pip-audit --strict --no-deps --disable-pip -r .venv/audited.txt

bench: .venv/installed
	$(BIN)/pip install -e '.[bench]'
	$(BIN)/tilegym bench run --json results.json
	$(BIN)/tilegym bench check results.json

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install '$(TORCH)'
	$(BIN)/pip install -e '.[dev]'
	touch $@
