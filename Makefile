PYTHON ?= python3
DEVICE ?= cpu
LOG2 ?= 10 20 24
VENV := .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench opencl

demo: $(VENV)/with-demo $(if $(filter cpu,$(DEVICE)),,opencl)
	$(BIN)/python -m examples.demo --device $(DEVICE) $(if $(IMAGE),"$(IMAGE)")

test: $(VENV)/with-test opencl
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/with-lint $(VENV)/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(CURDIR)/$(BIN):$$PATH" .ci/typecheck

bench: $(VENV)/with-test $(VENV)/with-peers $(if $(filter cpu,$(DEVICE)),,opencl)
	$(BIN)/python -m pytest bench/test_workloads.py bench/test_overheads.py --benchmark-quiet \
		--device $(DEVICE) $(addprefix --log2 ,$(LOG2)) --benchmark-json $(VENV)/results.json $(ARGS)
	$(BIN)/python -m bench.report $(VENV)/results.json

# Installs the PoCL wheel if the machine has no OpenCL runtime.
opencl: | $(VENV)/with-demo
	$(BIN)/python -c "import fusion, sys; sys.exit(len(fusion.devices()) < 2)" || $(BIN)/python -m pip install -q -e ".[pocl]"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
