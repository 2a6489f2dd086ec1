# `make test` and `make demo` set up a virtual environment in .venv and build into the checkout.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
IN_VENV := PATH="$(BIN):$$PATH"
NATIVE := CMakeLists.txt $(wildcard csrc/*/*)

.PHONY: test demo lint gpu-check

test: $(VENV)/built
	$(IN_VENV) python -m pytest

demo: $(VENV)/built
	$(IN_VENV) python examples/demo.py

lint: $(VENV)/built
	$(IN_VENV) ruff check .
	$(IN_VENV) ruff format --check .
	$(IN_VENV) mypy
	$(IN_VENV) clang-format --dry-run --Werror $$(git ls-files '*.h' '*.cpp' '*.cu' '*.cuh')

# Installs nothing and needs no network: it uses the torch that $(PYTHON) already has.
gpu-check:
	$(PYTHON) tests/gpu_check.py $(ARGS)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(IN_VENV) pip install --quiet "setuptools>=77" "cmake>=3.25" ninja "torch>=2.11" torchvision
	touch $@

$(VENV)/built: $(VENV)/installed setup.py $(NATIVE)
	$(IN_VENV) pip install --quiet --no-build-isolation --editable ".[dev]"
	touch $@
