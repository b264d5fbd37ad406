PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup test lint demo

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable ".[dev,datasets]"
	touch $@

test: $(READY)
	$(BIN)/pytest -q $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: $(READY)
	$(BIN)/outfold train examples/handbook --out runs/demo --preset quick --questions examples/handbook-questions.jsonl
	$(BIN)/outfold ask runs/demo "When was the cooperative founded?"
