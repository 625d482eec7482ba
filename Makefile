PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
KERNELS := $(wildcard detection/runtimes/native/kernels/* detection/postprocess/*.cpp)

.PHONY: install run test test-all lint format docs peers

install: $(INSTALLED)

run: $(INSTALLED)
	$(BIN)/python run.py --config yolov4_p5.yaml --limit 4

test: $(INSTALLED)
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest --numprocesses 2 --dist worksteal -m 'not thorough'

test-all: $(INSTALLED)
	$(BIN)/python -m pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(KERNELS) tests/native/*.cpp
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(KERNELS) tests/native/*.cpp

docs: $(INSTALLED)
	$(BIN)/python docs/generate_config_keys.py > docs/config-keys.md

peers: $(INSTALLED)
	$(BIN)/pip install --quiet --editable '.[peers]'
	$(PYTHON) -m venv .venv-opencv4
	.venv-opencv4/bin/pip install --quiet 'opencv-python-headless<5'
	$(BIN)/python benchmarks/peers.py $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml CMakeLists.txt $(KERNELS) | $(BIN)/pip
	$(BIN)/pip install --editable '.[dev]'
	touch $@
