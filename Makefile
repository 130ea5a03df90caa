PYTHON ?= python3
BIN := .venv/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M
DEMO_OUTPUT := build/smollm2-4bit
# Tiny models gain nothing from threads, and the tests' many processes share their bytecode.
PYTEST := OMP_NUM_THREADS=1 NUMBA_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
	PYTHONPATH="$(CURDIR)/tests/startup" $(BIN)/pytest -n auto --maxprocesses 4

# Where .ci/run installs llama.cpp and Ollama.
export PATH := $(PATH):$(CURDIR)/build/llama.cpp/bin:$(CURDIR)/build/ollama/bin

.PHONY: demo test test-long benchmark-gpu lint env

demo: .venv/ready
	$(BIN)/bitlathe quantize $(DEMO_MODEL) -o $(DEMO_OUTPUT) --overwrite
	$(BIN)/bitlathe eval $(DEMO_OUTPUT) --nsamples 8
	$(BIN)/bitlathe generate $(DEMO_OUTPUT) "A lathe is a machine that" --max-new-tokens 40

test: env
	$(PYTEST) --dist loadfile

test-long: env
	$(PYTEST) -m long

benchmark-gpu: .venv/ready
	$(BIN)/python benchmarks/gpu.py --work build/benchmarks

lint: .venv/ready-to-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

env: .venv/ready-to-test .venv-gptqmodel/ready

.venv/ready: $(wildcard pyproject.toml */pyproject.toml */*/pyproject.toml) hatch_build.py constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt torch
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/ready-to-test: .venv/ready requirements-dev.txt
	$(BIN)/pip install -q -c constraints.txt -r requirements-dev.txt
	touch $@

# A reader of its own: beside GPTQModel, auto-round would borrow its kernels.
.venv-gptqmodel/ready: constraints.txt
	$(PYTHON) -m venv .venv-gptqmodel
	.venv-gptqmodel/bin/pip install -q -c constraints.txt torch
	.venv-gptqmodel/bin/pip install -q -c constraints.txt gptqmodel optimum
	touch $@
