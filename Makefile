PYTHON ?= python3
BIN := .venv/bin
# A command that the tests are run through, such as a network sandbox.
WRAP ?=
IMAGES := .images
SOURCE := longrein base cluster experiments policy serving training

.PHONY: setup bytecode test test-quick test-manual test-systems lint demo docs constraints

INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
PYTEST = $(WRAP) $(BIN)/pytest -q --numprocesses=2 --dist=loadfile --no-loadscope-reorder --ignore=tests/systems --ignore=tests/manual

setup: .venv/.dev

.venv/.plain: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/.dev: .venv/.plain
	$(INSTALL) '.[dev]'
	touch $@

# The tests start hundreds of processes, which could each compile the source anew.
bytecode: setup
	$(BIN)/python -m compileall -q $(SOURCE)

test: bytecode
	$(PYTEST) --durations=15

test-quick: bytecode
	$(PYTEST) -m 'not ray and not slow'

# The manual's commands and snippets, and the notebook. They use the default ports, so they run one at a time.
test-manual: bytecode
	$(WRAP) $(BIN)/pytest -q --durations=5 tests/manual

# Real Slurm, Kubernetes, several hosts and a browser. It needs root and system packages, and names what is missing.
test-systems: setup $(IMAGES)/train.json $(IMAGES)/serve.json
	$(WRAP) $(BIN)/pytest -q --durations=0 --durations-min=10 tests/systems

# The Dockerfiles' steps, in clean roots. They download packages, so they run outside WRAP.
$(IMAGES)/%.json: $(shell git ls-files infra/docker $(SOURCE)) pyproject.toml constraints.txt | setup
	cd tests && ../$(BIN)/python -m systems.images $*

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: .venv/.plain
	$(BIN)/longrein demo

docs: setup
	cd tests && ../$(BIN)/python test_docs.py

# Records the versions in .venv as the ones that `make setup` installs.
constraints:
	$(BIN)/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt
