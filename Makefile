PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := setup.cfg setup.py $(wildcard nndump/formats/numbers/c/*)

.PHONY: demo test lint

# The sample holds a fault, so `check` exits 1; anything else is a failure of the demo.
demo: $(VENV)/.installed
	$(BIN)/nndump check samples/cpuacc_mean; test $$? -eq 1

test: $(VENV)/.dev-installed
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist worksteal

lint: $(VENV)/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict nndump converters

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

$(VENV)/.dev-installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@ $(VENV)/.installed
