PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2
BIN := $(abspath $(VENV))/bin
FOLDERS := dataset_format pipeline fields loader tools

.PHONY: demo test integration lint typecheck tree

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n $(JOBS)

integration: $(VENV)/.installed-integration
	$(BIN)/python -m pytest -n $(JOBS) --dist loadfile -m integration

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

typecheck: $(VENV)/.installed-lint tree
	cd build/typecheck && $(BIN)/mypy --config-file ../../pyproject.toml -p stoker

# mypy cannot follow setuptools' package-dir, so it gets the installed layout as a tree of links.
tree:
	rm -rf build/typecheck/stoker
	mkdir -p build/typecheck/stoker
	for path in api/*.py api/py.typed $(wildcard api/ffcv_compat) $(FOLDERS); do ln -s ../../../$$path build/typecheck/stoker/; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable . pytest
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
