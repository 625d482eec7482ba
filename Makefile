PYTHON ?= python3
BIN := .venv/bin
RUNNABLE := .venv/runnable
INSTALLED := .venv/installed
OPENCV4 := .venv-opencv4/installed
KERNELS := $(wildcard detection/engine/kernels/* detection/processing/*.[ch]pp)

.PHONY: install run test test-thorough test-all test-installs faults lint format docs peers opencv4

install: $(INSTALLED)

run: $(RUNNABLE)
	$(BIN)/python run.py --config demo.yaml

# Bytecode is compiled first, for the tests' many child processes. Idle threads sleep, for the
# other worker's sake.
PYTEST = $(BIN)/python -m compileall -q detection && \
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

test: $(INSTALLED)
	$(PYTEST) -m 'not thorough' $(ARGS)

test-thorough: $(INSTALLED) $(OPENCV4)
	$(PYTEST) -m thorough $(ARGS)

test-all: test test-thorough

test-installs: $(INSTALLED)
	$(BIN)/python tests/check_installs.py $(ARGS)

faults: $(INSTALLED)
	$(BIN)/python tests/plant_faults.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(KERNELS) tests/engine/*.cpp
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(KERNELS) tests/engine/*.cpp

docs: $(INSTALLED)
	$(BIN)/python docs/generate_config_keys.py > docs/config-keys.md
	$(BIN)/python docs/generate_python_reference.py > docs/python-reference.md

peers: $(INSTALLED) $(OPENCV4)
	$(BIN)/pip install --quiet --editable '.[peers]'
	$(BIN)/python benchmarks/peers.py $(ARGS)

opencv4: $(OPENCV4)

# OpenCV 5 no longer reads Darknet files, and the two cannot share an environment.
$(OPENCV4):
	$(PYTHON) -m venv .venv-opencv4
	.venv-opencv4/bin/pip install --quiet 'opencv-python-headless<5'
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# Only what the demo needs. The tests add the optional runtimes and the development tools.
$(RUNNABLE): pyproject.toml CMakeLists.txt $(KERNELS) | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

$(INSTALLED): pyproject.toml CMakeLists.txt $(KERNELS) | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@ $(RUNNABLE)
