BIN := .venv/bin
# Two dependencies have no wheel: the first is pure Python, and only the tests need the second.
WHEELS := --only-binary :all: --no-binary antlr4-python3-runtime,pyjpegls,fedcrc
PINNED := --quiet --constraint constraints.txt $(WHEELS)
PIP_INSTALL := -m pip install --no-compile $(PINNED)
# Nothing is compiled to bytecode at installation, so Python must cache what it imports.
unexport PYTHONDONTWRITEBYTECODE

# The first of these commands that runs Python 3.14 or later. Each is also tried outside the
# checkout, where .python-version does not restrict pyenv.
find_python = $(shell for name in $(1); do for directory in . /; do (cd $$directory && $$name -c \
	'import sys; assert sys.version_info >= (3, 14); print(sys.executable)' 2>/dev/null) && exit; \
	done; done)
PYTHON ?= $(call find_python,python$(shell cat .python-version) python3 python3.15 python)
LATEST_PYTHON ?= $(call find_python,python3.15)

.PHONY: demo test test-wheel lint benchmarks

demo: .venv/.base
	$(BIN)/fedcrc simulate

test: .venv/.dev lint
	OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

# Installs the base package on the latest Python, and runs its commands outside the checkout.
test-wheel:
	$(or $(LATEST_PYTHON),$(error Python 3.15 was not found. Set LATEST_PYTHON to its path)) \
		-m venv --clear .venv-wheel
	.venv-wheel/bin/python $(PIP_INSTALL) .
	bash tests/base_install.sh .venv-wheel/bin

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/.dev
	$(BIN)/python $(PIP_INSTALL) --editable ".[benchmarks]"
	$(BIN)/python -m simulations.benchmarks $(LABELS)

.venv/pyvenv.cfg: .python-version
	$(or $(PYTHON),$(error Python 3.14 or later was not found. Set PYTHON to its path)) \
		-m venv --clear .venv

.venv/.base: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(BIN)/python $(PIP_INSTALL) --editable ".[ray]"
	touch $@

# uv unpacks torch's 5 GB in parallel.
.venv/.dev: pyproject.toml constraints.txt .venv/pyvenv.cfg
	$(BIN)/python $(PIP_INSTALL) uv
	$(BIN)/uv pip install --python $(BIN)/python $(PINNED) --editable ".[dev,dicom,models,partitions,ray]"
	touch $@ .venv/.base
