PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = -m pytest --numprocesses=auto --maxprocesses=8 --dist=worksteal

.PHONY: demo test test-oldest lint reference bench bench-gpu

demo: $(VENV)/with-test
	$(BIN)/python launch.py --config=configs/sys4.py

# Level 1 halves the compilation time. `.ci/run` clears it, to test the code that users get.
# Level 0 runs too slowly, and gives NaN gradients in SoundNet.
test: export XLA_FLAGS ?= --xla_backend_optimization_level=1
# The workers occupy every core, so idle BLAS threads would only spin.
test: export OMP_NUM_THREADS ?= 1
# Without bytecode files, each of the tests' subprocesses would compile the package again.
test: export PYTHONDONTWRITEBYTECODE =
test: $(VENV)/with-test
	$(BIN)/python $(PYTEST)

test-oldest: $(BIN)/python
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv venv --clear --python $(BIN)/python $(VENV)-oldest
	$(BIN)/uv pip install --python $(VENV)-oldest --resolution lowest-direct --editable '.[test]'
	$(VENV)-oldest/bin/python $(PYTEST)

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference:
	$(PYTHON) docs/make_reference.py

bench: $(VENV)/with-bench
	$(BIN)/python -m benchmarks $(ROWS)

# JAX must fail without a GPU, and must leave PyTorch some of its memory.
bench-gpu: $(VENV)/with-bench $(VENV)/with-cuda
	JAX_PLATFORMS=cuda XLA_PYTHON_CLIENT_PREALLOCATE=false $(BIN)/python -m benchmarks $(ROWS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml setup.py | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@
