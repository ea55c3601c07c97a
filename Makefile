PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
TORCH := torch==2.13.0
PYTEST := $(BIN)/python -m pytest -n 2 --dist worksteal

.PHONY: bench demo docs test test-all test-slow lint

demo: $(VENV)/.base
	$(BIN)/rankdbg demo

test: $(VENV)/.test
	$(PYTEST) -m "not slow"

test-all: test test-slow

# Tests with frameworks, MPI, editors and other Pythons.
test-slow: $(VENV)/.frameworks
	tests/slow/install-tools
	$(PYTEST) -m slow

bench: $(VENV)/.frameworks
	tests/slow/install-tools
	PYTHONPATH=tests $(BIN)/python bench/run.py $(ONLY)

docs: $(VENV)/.base
	$(BIN)/python docs/make_reference.py

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

$(VENV)/.base: pyproject.toml src/rankdbg_agent.pth
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) $(TORCH) numpy -e .
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(PIP) $(TORCH) -e ".[test,lint]"
	touch $@

$(VENV)/.frameworks: $(VENV)/.test
	$(PIP) setuptools wheel ninja
	DS_ACCELERATOR=cpu $(PIP) --no-build-isolation $(TORCH) deepspeed accelerate transformers peft datasets mpi4py pydevd-pycharm
	touch $@
