PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# pip compiles on one core, and no editable package. Each step and rank would where Python may not write its cache.
# Some packages hold files for other versions of Python, which pip passes over too. Their own tests are never imported.
INSTALL := $(BIN)/pip install -qq --no-compile -c constraints.txt -e
COMPILE := $(BIN)/python -m compileall -qq -j0 -x 'site-packages/.*/tests/' $(VENV)/lib src/trainlane components pipelines || true

IMAGE ?= trainlane
ACCELERATOR ?= cpu
ENGINE ?= $(firstword $(shell command -v podman || command -v docker || command -v buildah) podman)

KIT ?= gpu-kit
KIT_PYTHON ?= 3.12
KIT_CUDA ?= 13
DEVICE ?= cuda
RESULTS ?= gpu-results

.PHONY: run install-client install-dev install-beds test test-fast test-sweeps test-cluster test-slurm test-fabric test-serving test-vm lint format pipeline docs image bench gpu-kit test-gpu bench-gpu

run: $(VENV)/.installed
	$(BIN)/trainlane run quickstart

# The light install, without torch.
install-client: .venv-client/.installed

install-dev: $(VENV)/.installed-dev

# One after another, as each uses apt. A test bed also installs what it lacks when it starts.
install-beds:
	tests/cluster/run.sh install
	tests/slurm/run.sh install
	tests/fabric/run.sh install

# Three workers on two cores, as many tests wait for a while.
test: $(VENV)/.installed-dev
	$(BIN)/pytest -n 3 --dist worksteal

test-fast: $(VENV)/.installed-dev
	$(BIN)/pytest -n 2 --dist worksteal tests/unit

# Every chat template and architecture, of which `make test` runs a sample.
test-sweeps: $(VENV)/.installed-dev
	TRAINLANE_SWEEP=all $(BIN)/pytest tests/sweeps

# These five need root. docs/testing.md says what each installs and starts.
test-cluster: $(VENV)/.installed-dev .venv-client/.installed
	VENV=$(abspath $(VENV)) tests/cluster/run.sh

test-slurm: $(VENV)/.installed-dev
	VENV=$(abspath $(VENV)) tests/slurm/run.sh

test-fabric: $(VENV)/.installed-dev
	VENV=$(abspath $(VENV)) tests/fabric/run.sh

test-serving: $(VENV)/.installed-dev
	VENV=$(abspath $(VENV)) tests/serving/run.sh

test-vm: $(VENV)/.installed-dev
	VENV=$(abspath $(VENV)) tests/vm/run.sh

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
	$(BIN)/python docs/api.py > docs/api.md

image:
	$(ENGINE) build -f images/Containerfile --build-arg ACCELERATOR=$(ACCELERATOR) -t $(IMAGE) .

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(ROWS)

gpu-kit:
	$(PYTHON) -m benchmarks.kit.gather $(KIT) --python $(KIT_PYTHON) --cuda $(KIT_CUDA)

# These two use PYTHON's own packages and the kit's wheels, so they need no network. See docs/testing.md.
test-gpu:
	TRAINLANE_KIT_DEVICE=$(DEVICE) $(PYTHON) -m tests.gpu --kit $(KIT) --results "$(RESULTS)" $(CHECKS)

bench-gpu:
	TRAINLANE_KIT_DEVICE=$(DEVICE) $(PYTHON) -m benchmarks.kit --kit $(KIT) --results "$(RESULTS)" $(CHECKS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into $(VENV). The first time, this takes a few minutes."
	$(INSTALL) .
	@$(COMPILE)
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing into $(VENV), with the development tools."
	$(INSTALL) '.[dev]'
	@$(COMPILE)
	@touch $@ $(VENV)/.installed

.venv-client/.installed: requirements-client.txt constraints.txt
	$(PYTHON) -m venv .venv-client
	.venv-client/bin/pip install -qq -c constraints.txt -r requirements-client.txt
	.venv-client/bin/pip install -qq --no-deps -e .
	@touch $@

$(VENV)/.installed-bench: pyproject.toml | $(BIN)/pip
	@echo "Installing into $(VENV), with the peers."
	$(BIN)/pip install -qq -e '.[bench]'
	@touch $@ $(VENV)/.installed
