PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: run test test-gpu lint setup benchmark

run: $(READY)
	$(BIN)/lightning-gnn fit $(ARGS)

# Without the GPU, so that the tests on Triton's interpreter run everywhere.
test: lint
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

# With the Python at hand, since a GPU machine has its own torch. It needs neither Hydra nor pyarrow.
test-gpu:
	$(PYTHON) -m pytest --confcutdir=tests/gpu tests/gpu $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

benchmark: $(READY)
	$(BIN)/python benchmarks/compare.py $(ARGS)

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
