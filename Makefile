PYTHON ?= python3
BIN := .venv/bin
STACKS_BIN := .venv-stacks/bin

# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-stacks test-slow check docs

demo: .venv/installed
	$(BIN)/pytest -v examples

test: check
	$(BIN)/pytest -n 2 --dist loadfile -q -m 'not slow'

test-stacks: test-slow

test-slow: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile -q -m slow

check: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/findings.py > docs/findings.md

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Python compiles the few modules that are imported, which is quicker than letting pip compile them all.
.venv-stacks/installed: pyproject.toml constraints.txt tests/stacks/requirements.txt
	$(PYTHON) -m venv .venv-stacks
	DS_BUILD_OPS=0 $(STACKS_BIN)/pip install --quiet --no-compile --constraint constraints.txt \
		--requirement tests/stacks/requirements.txt --editable .
	touch $@
