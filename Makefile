PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint docs notebooks floors compare benchmarks tiny-benchmark

demo: $(VENV)/.plot
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# Runs the notebooks from the top. With ARGS=--inplace it also stores their outputs.
notebooks: $(VENV)/.dev
	$(BIN)/jupyter execute --timeout 600 $(ARGS) examples/*.ipynb

# Installs the lowest versions that pyproject.toml allows, in an environment of their own, and tries the main calls.
floors:
	$(PYTHON) -m venv $(VENV)-floors
	$(VENV)-floors/bin/pip install --quiet . $$($(PYTHON) tests/floors.py --pins)
	$(VENV)-floors/bin/python tests/floors.py

# Compares the results of the public calls with those of the commit BASE. ARGS may name some of the cases.
BASE ?= HEAD
compare: $(VENV)/.dev
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.compare $(BASE) $(ARGS)

benchmarks: $(VENV)/.benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

# Imports every benchmark, and runs the suite's smallest case, which needs no download.
tiny-benchmark: $(VENV)/.benchmarks
	$(BIN)/python -c "import importlib, pkgutil; [importlib.import_module(m.name) for m in pkgutil.walk_packages(['benchmarks'], 'benchmarks.')]"
	rm -rf build/tiny-benchmark
	$(BIN)/python -m benchmarks suite --cases digits --seeds 0 --cache build/tiny-benchmark

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.plot $(VENV)/.dev $(VENV)/.benchmarks: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
