PYTHON ?= python3
BIN := .venv/bin
STACKS_BIN := .venv-stacks/bin
OLDEST_BIN := .venv-oldest/bin

# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-stacks test-libraries test-slow test-oldest check docs

demo: .venv/installed
	$(BIN)/pytest -v examples

test: check
	$(BIN)/pytest -n 2 --dist loadfile -q -m 'not slow'

test-stacks: test-oldest test-slow test-libraries

test-slow: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile -q -m slow

test-libraries: .venv-stacks/installed
	$(STACKS_BIN)/pytest -n 2 -q --timeout 900 tests/stacks

test-oldest: .venv-oldest/installed
	$(OLDEST_BIN)/python -m pytest -n 2 --dist loadfile -q -m 'not slow' $$(cat tests/oldest/quick.txt)

check: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/findings.py > docs/findings.md
	$(BIN)/python docs/rules.py > docs/rules.md

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Python compiles the few modules that are imported, which is quicker than letting pip compile them all.
.venv-stacks/installed: pyproject.toml constraints.txt tests/stacks/*.txt
	$(PYTHON) -m venv .venv-stacks
	DS_BUILD_OPS=0 $(STACKS_BIN)/pip install --quiet --no-compile --constraint constraints.txt \
		--requirement tests/stacks/requirements.txt --editable .
	$(STACKS_BIN)/pip install --quiet --no-compile --no-deps --upgrade --target .venv-stacks/later-torchtitan \
		--requirement tests/stacks/later-torchtitan.txt
	touch $@

.venv-oldest/installed: .venv/installed tests/oldest/environment.py
	$(BIN)/python tests/oldest/environment.py .venv-oldest
	touch $@
