# Needs Python 3.11 or later, make and a C compiler. Everything else goes into .venv.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := pyproject.toml CMakeLists.txt $(wildcard runtime/native/*.[ch] runtime/native/*/*)
# The tests start many processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-large test-gpu gpu-kit lint bench clean

demo: .venv/built
	$(BIN)/python examples/demo.py

test: .venv/has-test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal $(PYTEST_FLAGS)

# Tensors of more than 2^31 elements, which take some gigabytes.
test-large: .venv/has-test
	$(BIN)/python -m pytest tests/ops/large_tensors.py $(PYTEST_FLAGS)

# The same tests on a real GPU. Install a CUDA build of PyTorch and CuPy into .venv first.
test-gpu: .venv/has-test .venv/has-cuda
	$(BIN)/python -m pytest -m gpu --require-gpu $(PYTEST_FLAGS)

# One file that runs those tests and the race against cuBLAS on a machine with no network.
gpu-kit:
	$(PYTHON) -m tools.gpu_kit.pack build/gpu-kit.pyz $(KIT_FLAGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Measures every suite, and writes the figures into the manual, even if some rows failed.
bench: .venv/has-peers .venv/has-examples
	$(BIN)/python -m benchmarks.record $(BENCH_FLAGS); status=$$?; $(BIN)/python -m benchmarks.page && exit $$status

clean:
	rm -rf .venv build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/built: $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# One of pyproject.toml's extras, without building the package again.
.venv/has-%: .venv/built
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["$*"], sep="\n")' > $@.txt
	$(BIN)/python -m pip install --quiet --requirement $@.txt
	touch $@
