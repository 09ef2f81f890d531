PYTHON ?= python3
VENV ?= .venv
# The versions to install. Empty for the newest.
CONSTRAINTS ?= constraints.txt
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# Without the GPU, so that the tests on Triton's interpreter run everywhere.
PYTEST := CUDA_VISIBLE_DEVICES= $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: run test pytest test-quick test-gpu lint docs setup benchmark

run: $(READY)
	$(BIN)/lightning-gnn fit $(ARGS)

test: lint pytest

pytest: $(READY)
	$(PYTEST) $(ARGS)

test-quick: $(READY)
	$(PYTEST) -m 'not slow' $(ARGS)

# With the Python at hand, since a GPU machine has its own torch. It needs neither Hydra nor pyarrow.
test-gpu:
	$(PYTHON) -m pytest --confcutdir=tests/gpu tests/gpu $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: $(READY)
	$(BIN)/sphinx-build -W --keep-going -q docs build/docs

benchmark: $(READY)
	$(BIN)/python benchmarks/compare.py $(ARGS)

setup: $(READY)

$(READY): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet $(addprefix --constraint ,$(CONSTRAINTS)) --editable '.[dev]'
	touch $@
