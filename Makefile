PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
INSTALL ?= $(BIN)/pip install --disable-pip-version-check
# Few of the installed modules are ever imported, so they are compiled on first use, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup test lint demo bench

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --quiet --no-compile --constraint constraints.txt --editable ".[dev,bench,datasets,dense,tensorboard]"
	touch $@

test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(READY)
	$(BIN)/python -m benchmarks.speed $(ARGS)

demo: $(READY)
	$(BIN)/outfold train examples/handbook --out runs/demo --preset quick --questions examples/handbook-questions.jsonl
	$(BIN)/outfold ask runs/demo "When was the cooperative founded?"
