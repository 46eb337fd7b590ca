PYTHON ?= python3
DEVICE ?= cpu
ON ?= arm intel oldest newest
VENV := .venv
BIN := $(VENV)/bin
OPENCL := $(if $(filter opencl%,$(DEVICE)),opencl)

.PHONY: demo test test-platforms test-wine-mesa lint bench opencl

demo: $(VENV)/with-demo $(OPENCL)
	$(BIN)/python -m examples.demo --device $(DEVICE) $(if $(IMAGE),"$(IMAGE)")

test: $(VENV)/with-test opencl
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

# A cross-section of the tests on other platforms; `python -m tools.platforms --help` lists them.
test-wine-mesa: ON = windows mesa
test-platforms test-wine-mesa: $(VENV)/with-tools
	$(BIN)/python -m tools.platforms $(ON) --pytest $(ARGS)

lint: $(VENV)/with-lint $(VENV)/with-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(CURDIR)/$(BIN):$$PATH" .ci/typecheck

# Measures this machine and writes docs/performance.md; `python -m bench --help` lists the SUITES.
bench: $(VENV)/with-test $(VENV)/with-peers $(OPENCL)
	$(BIN)/python -m bench $(SUITES) --device $(DEVICE)

# Installs PoCL into the virtual environment if no driver of the machine's can run a kernel.
opencl: $(VENV)/with-tools
	$(BIN)/python -m tools.opencl

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
