PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(abspath $(VENV))/bin
FOLDERS := dataset_format pipeline fields loader tools
ARM_PYTHON := PYTHONPATH=$(abspath build/typecheck) STOKER_CACHE_DIR=$(abspath build/arm/cache) STOKER_TEST_DATA= build/arm/bin/python
ARM_TESTS ?= $(addprefix tests/fields/test_, $(addsuffix .py, jpeg jpeg_index jpeg_reduction tile_groups sample_tiles sample_crops)) \
	$(addprefix tests/fields/test_, $(addsuffix .py, coefficient_packing coefficient_tiles tiled_codecs)) \
	tests/fields/deep/test_deep_pipelines.py \
	$(addprefix tests/pipeline/test_, $(addsuffix .py, checksum resize transforms colour_transforms colour_kernels warp mixing)) \
	$(addprefix tests/dataset_format/test_, $(addsuffix .py, writer frozen_file))

.PHONY: demo test integration other-cpus arm lint typecheck tree

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n $(JOBS)

integration: $(VENV)/.installed-integration
	$(BIN)/python -m pytest -n $(JOBS) --dist loadfile -m integration

other-cpus: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n $(JOBS) -m other_cpus

# The tests of kernels and of the writer on an emulated aarch64 CPU. It needs Debian's apt and qemu-user-static.
arm: $(VENV)/.installed-test build/arm/.installed tree
	rm -rf build/arm/exchange
	$(BIN)/python tests/arm/exchange.py build/arm/exchange
	$(ARM_PYTHON) tests/arm/exchange.py build/arm/exchange
	$(BIN)/python tests/arm/exchange.py build/arm/exchange
	$(ARM_PYTHON) -m pytest --timeout 0 $(ARM_TESTS)

build/arm/.installed: tests/arm/set_up.sh | $(BIN)/python
	tests/arm/set_up.sh build/arm $(BIN)/python
	touch $@

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

typecheck: $(VENV)/.installed-lint tree
	cd build/typecheck && $(BIN)/mypy --config-file ../../pyproject.toml -p stoker

# mypy cannot follow setuptools' package-dir, so it gets the installed layout as a tree of links.
tree:
	rm -rf build/typecheck/stoker
	mkdir -p build/typecheck/stoker
	for path in api/*.py api/py.typed api/compose $(wildcard api/ffcv_compat) $(FOLDERS); do ln -s ../../../$$path build/typecheck/stoker/; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable . pytest
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
