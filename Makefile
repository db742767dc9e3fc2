PYTHON ?= python3
# Which torch goes into a new .venv, for instance TORCH=torch==2.13.0
TORCH ?= torch>=2.11
BIN := .venv/bin
OLDEST := 5.17.0

QUICK := $(addprefix tests/, ops gradients weights compat test_layout.py engine/test_memory.py cli/test_bench_check.py \
	generation/test_loop.py generation/test_state.py generation/test_caches.py transformers/test_long_tail.py)
NOT_QUICK := triton or every_op or compil or quantized or wide or sampling or _step.py or per_token or delta_rule \
	or mhc or mamba2 or large_tiles or each_kind_of_tile or many_rows
ON_OLDEST := $(addprefix tests/, test_internals.py quantizers/test_formats.py \
	$(patsubst %,generation/test_%.py, loop state caches adapters batching drafts) \
	$(patsubst %,transformers/test_%.py, census inferred long_tail lora patching qwens_and_gemmas))

.PHONY: demo test test-quick test-oldest test-all test-wheel lint docs audit bench

demo: .venv/installed
	$(BIN)/python modeling/demo.py

test: lint
	$(BIN)/pytest -n auto --maxprocesses 14 --dist loadgroup

test-quick: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/pytest -q -n auto --maxprocesses 14 $(QUICK) -k 'not ($(NOT_QUICK))'

# The older transformers lies beside .venv's, and comes first on the path. The newer hub's pytest plug-in would not load.
test-oldest: .venv/installed .venv/transformers-$(OLDEST)
	PYTHONPATH=.venv/transformers-$(OLDEST) PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -p xdist -n auto --maxprocesses 14 --transformers $(OLDEST) $(ON_OLDEST)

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

.venv/transformers-%: | .venv/installed
	rm -rf $@.part
	$(BIN)/pip install -q --no-compile --target $@.part transformers==$*
	mv $@.part $@
