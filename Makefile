PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test lint format benchmark check-speech gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt setup.py $(wildcard omni_runtime/engine/native/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[piper,dev]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/python examples/offline_inference.py --query-type use_image

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

check-speech: $(INSTALLED)
	$(BIN)/python examples/check_speech.py $(ARGS)

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/against_baseline.py

# It installs nothing, so that it can use the torch that a GPU machine comes with.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) tests/gpu/check.py $(ARGS)
