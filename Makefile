PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
CLICKHEAT_DATA ?= $(wildcard ../shared/data)
CLICKHEAT_CASES ?= $(wildcard ../shared/inputs/cases)
export CLICKHEAT_DATA CLICKHEAT_CASES

.PHONY: install demo test lint bench

install: .venv/installed

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt .ci/requirements.py
	$(BIN)/python .ci/requirements.py dev > .venv/requirements.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --requirement .venv/requirements.txt
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: install
	$(BIN)/clickheat demo --out runs/demo --force

test: install
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

bench: install
	$(BIN)/pip install --quiet duckdb
	$(BIN)/python experiments/speed.py $(wildcard ../shared/bench)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
