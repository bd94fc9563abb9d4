PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test lint format pipeline docs bench

run: $(VENV)/.installed
	$(BIN)/trainlane run quickstart

test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

format: $(VENV)/.installed-dev
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

pipeline: $(VENV)/.installed
	$(BIN)/python -m trainlane.pipelines.train

docs: $(VENV)/.installed
	$(BIN)/python -m trainlane.settings.reference > docs/settings.md

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	@echo "Installing into $(VENV). The first time, this takes a few minutes."
	$(BIN)/pip install -qq -e .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	@echo "Installing into $(VENV), with the development tools."
	$(BIN)/pip install -qq -e '.[dev]'
	@touch $@ $(VENV)/.installed
