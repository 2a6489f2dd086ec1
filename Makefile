# `make test` and `make demo` set up a virtual environment in .venv and build into the checkout.
VERSION := $(shell cat .python-version)
GPU_PYTHON := $(or $(PYTHON),python3)
PYTHON ?= python$(VERSION)
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
IN_VENV := PATH="$(BIN):$$PATH"
IS_VERSION := -c 'import sys; sys.exit(not sys.version.startswith("$(VERSION)."))' 2>/dev/null
NATIVE := CMakeLists.txt $(wildcard csrc/*/*)

.PHONY: test demo lint gpu-check

# Threads that spin while they wait would hold up the other process.
test: $(VENV)/built
	$(IN_VENV) OMP_WAIT_POLICY=passive python -m pytest -n 2 --dist loadfile --durations 10

demo: $(VENV)/built
	$(IN_VENV) python examples/demo.py

lint: $(VENV)/built
	$(IN_VENV) ruff check .
	$(IN_VENV) ruff format --check .
	$(IN_VENV) mypy
	$(IN_VENV) clang-format --dry-run --Werror $$(git ls-files '*.h' '*.cpp' '*.cu' '*.cuh')

# Installs nothing and needs no network: it uses the machine's own Python and torch.
gpu-check:
	$(GPU_PYTHON) tests/gpu_check.py $(ARGS)

$(VENV)/installed: pyproject.toml .python-version
	@$(PYTHON) $(IS_VERSION) || { \
		echo "This needs Python $(VERSION), and '$(PYTHON)' is missing or is another version." >&2; \
		echo "Install it, or name it: make PYTHON=/path/to/python$(VERSION) ..." >&2; exit 1; }
	@# What an earlier Python installed and built is of no use to this one.
	@if [ -f $@ ] && ! "$(BIN)/python" $(IS_VERSION); then rm -rf $(VENV) build/native; fi
	$(PYTHON) -m venv $(VENV)
	$(IN_VENV) pip install --quiet "setuptools>=84" "cmake>=4.5" "ninja>=1.13" "torch>=2.11"
	touch $@

$(VENV)/built: $(VENV)/installed setup.py $(NATIVE)
	$(IN_VENV) pip install --quiet --no-build-isolation --editable ".[dev]"
	touch $@
