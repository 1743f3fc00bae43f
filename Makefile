PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --disable-pip-version-check
INSTALL := $(PIP_INSTALL) --quiet --constraint constraints.txt --editable
# Idle OpenMP and OpenBLAS threads spin by default, which takes CPU time from the other test workers.
PYTEST := OMP_WAIT_POLICY=passive OPENBLAS_THREAD_TIMEOUT=4 $(BIN)/pytest -ra

.PHONY: demo test test-bounds lint libvirt constraints

demo: .venv/has-oddhost
	$(BIN)/oddhost demo

test: .venv/has-tools
	$(PYTEST) --numprocesses auto --maxprocesses 4 --dist worksteal --durations 30

# The engine's tests with bounds checks in compiled code. Numba's cache ignores that option, so it gets its own.
# They run in one process, because each worker would compile the engine.
test-bounds: .venv/has-tools
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(CURDIR)/.venv/bounds-cache \
		$(PYTEST) tests/engine -k 'not documented_score_component'

lint: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# libvirt's binding is built from source, so it is optional: it needs a C compiler, libvirt-dev and pkg-config.
libvirt: .venv/has-tools
	$(INSTALL) '.[libvirt]'

# Pin the newest versions that pyproject.toml allows, for every Python and system it supports.
constraints: .venv/has-tools
	$(BIN)/uv pip compile pyproject.toml --extra dev --extra libvirt --universal --python-version 3.11 --upgrade \
		--no-header --no-annotate --quiet --output-file constraints.txt

.venv/has-oddhost: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("oddhost needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/has-tools: .venv/has-oddhost
	$(INSTALL) '.[dev]'
	touch $@
