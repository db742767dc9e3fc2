PYTHON ?= python3
# Which torch goes into a new .venv, for instance TORCH=torch==2.13.0
TORCH ?= torch>=2.11
BIN := .venv/bin

.PHONY: demo test test-all lint bench

demo: .venv/installed
	$(BIN)/python modeling/demo.py

test: lint
	$(BIN)/pytest -n auto --maxprocesses 14 --dist loadgroup

test-all: lint
	$(BIN)/pytest -n auto --maxprocesses 14 --dist loadgroup --thorough

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/pip install -e '.[bench]'
	$(BIN)/tilegym bench run --json results.json
	$(BIN)/tilegym bench check results.json

.venv/installed: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install '$(TORCH)'
	$(BIN)/pip install -e '.[dev]'
	touch $@
