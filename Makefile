PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Apart, so that the other tests and mypy never see the frameworks or their pins.
FRAMEWORKS := $(VENV)/frameworks
# Apart too, for the peers that `make bench` measures.
BENCH ?= $(VENV)/bench
TORCH := torch==2.13.0
# pdb and the garbage collector differ between these, so some tests run on each that is installed.
MINORS := 3.10 3.11 3.12 3.13 3.14
# With the newest torch, CI keeps this one, the last whose "nccl" is the first ProcessGroupNCCL.
OLDER_TORCH := 2.14.1
TORCH_RANGE ?= 2.9.1 2.10.0 2.11.0 2.12.1 2.13.0 $(OLDER_TORCH) 2.15.0 newest
RECOVERY := tests/remote/engine/recovery
ON_ONE_CARD := tests/gpu/test_devices.py $(RECOVERY)/test_nccl_*.py $(RECOVERY)/test_interrupts.py
ON_MODERN := $(addprefix tests/schedulers/test_,modern_sites.py held_jobs.py hosts.py slurm.py) \
    tests/client/batch/test_requeue.py tests/remote/snapshots/test_cluster.py
RANKS_ENVIRONMENT := $(BIN)/python -m tests.simgpu.environments
# The test cluster installs its own packages.
SYSTEM_PACKAGES := bubblewrap chromium fonts-dejavu-core
LABEXTENSION := $(wildcard $(addprefix labextension/,package*.json tsconfig.json schema/* src/* style/*))
# The tests wait about half of the time, so it takes four workers to keep two cores busy.
WORKERS ?= 4
# A file's tests share ranks, so they stay together. Those that wait longest for SLURM come first.
SPREAD = -n $(WORKERS) --dist=loadfile --no-loadscope-reorder --ignore=tests/frameworks
# Here the files with the most tests take longest, which is xdist's own order.
SPREAD_RANKS = $(filter-out --no-loadscope-reorder,$(SPREAD))
REPORT = --durations=25 --junitxml=build/reports/$@.xml
# pip would compile on one core, and the packages' own tests too. Some files are for newer Pythons.
COMPILE := $(BIN)/python -m compileall -qq -j0 -x 'site-packages/.*/tests/' $(VENV)/lib || true
# Without Node, the JupyterLab extension is left out, and its lint and tests are skipped. Not in CI.
ifeq ($(CI),true)
export SPMD_LABEXTENSION := require
endif

.PHONY: demo lab test-fast test test-all test-main test-slow test-cluster test-frameworks bytecode
.PHONY: test-modern test-gpu test-gpu-all test-gpu-ci test-torch
.PHONY: bench bench-scale lint lint-fast lint-js system-packages

demo: $(VENV)/demo.installed
	$(BIN)/python examples/run_notebook.py examples/quickstart.ipynb

lab: $(VENV)/lab.installed
	$(BIN)/jupyter lab examples/quickstart.ipynb

# These wait less, and each worker starts the shared ranks again.
test-fast: WORKERS = 3
test-fast: lint-fast bytecode
	$(BIN)/pytest $(REPORT) $(SPREAD) -m fast $(ARGS)

test: lint test-main

test-all: test test-slow test-modern test-frameworks test-gpu-all

test-main: system-packages bytecode
	$(BIN)/pytest $(REPORT) $(SPREAD) -m 'not slow and not gpu' $(ARGS)

test-slow: system-packages bytecode $(VENV)/pythons.installed
	$(BIN)/pytest $(REPORT) $(SPREAD) -m 'slow and not gpu' $(ARGS)

test-cluster: system-packages bytecode
	$(BIN)/pytest $(REPORT) $(SPREAD) -m 'cluster and not gpu' $(ARGS)

test-modern: system-packages bytecode
	SPMD_TEST_PROFILE=modern $(BIN)/pytest $(REPORT) $(SPREAD) -m 'cluster and not (gpu or slow)' \
	    $(ON_MODERN) $(ARGS)

test-frameworks: system-packages $(FRAMEWORKS)/installed
	@# Compiling all of the frameworks would take minutes, so Python keeps just what it imports.
	PYTHONDONTWRITEBYTECODE= $(FRAMEWORKS)/bin/pytest $(REPORT) tests/frameworks $(ARGS)

# With a real GPU, four NCCL ranks share one card and use the torch in $(VENV). One worker runs
# them, since they take turns on it. Without one, they use the newest torch on the simulated GPU.
test-gpu: bytecode
	if $(BIN)/python -c 'import torch; exit(not torch.cuda.is_available())'; then \
	    SPMD_TEST_GPUS=1 $(BIN)/pytest $(REPORT) -m 'gpu and not slow' $(ON_ONE_CARD) $(ARGS); \
	else $(RANKS_ENVIRONMENT) newest && \
	    SPMD_TEST_TORCH=newest $(BIN)/pytest $(REPORT) $(SPREAD_RANKS) -m 'gpu and not slow' $(ARGS); \
	fi

test-gpu-ci: test-gpu
	$(RANKS_ENVIRONMENT) $(OLDER_TORCH)
	SPMD_TEST_TORCH=$(OLDER_TORCH) $(BIN)/pytest $(REPORT) $(SPREAD_RANKS) -m 'gpu and not slow' \
	    $(RECOVERY)/test_nccl_*.py $(ARGS)

test-gpu-all: system-packages bytecode
	$(RANKS_ENVIRONMENT) newest 'transformers>=5.27,<6'
	SPMD_TEST_TORCH=newest $(BIN)/pytest $(REPORT) $(SPREAD_RANKS) -m gpu $(ARGS)
	$(RANKS_ENVIRONMENT) $(OLDER_TORCH)
	SPMD_TEST_TORCH=$(OLDER_TORCH) $(BIN)/pytest $(REPORT:.xml=-older.xml) $(SPREAD_RANKS) -m gpu \
	    $(RECOVERY) $(ARGS)

# Each release takes 6 GB, so all but CI's two are removed again.
test-torch: bytecode
	@for release in $(TORCH_RANGE); do \
	    echo "== torch $$release"; \
	    $(RANKS_ENVIRONMENT) $$release && SPMD_TEST_TORCH=$$release $(BIN)/pytest \
	        $(REPORT:.xml=-$$release.xml) $(SPREAD_RANKS) -m 'not slow' $(RECOVERY) $(ARGS) \
	        || failed="$$failed $$release"; \
	    case $$release in newest|$(OLDER_TORCH)) ;; *) $(RANKS_ENVIRONMENT) --remove $$release;; esac; \
	done; \
	[ -z "$$failed" ] || { echo "Failed on torch$$failed"; exit 1; }

# Under PYTHONDONTWRITEBYTECODE, each of hundreds of kernels would compile the package again.
bytecode: $(VENV)/test.installed
	@$(BIN)/python -m compileall -q jupyter_spmd

bench: $(BENCH)/installed
	@PYTHONPATH=$${PYTHONPATH:-$(CURDIR)} $(BENCH)/bin/python -m benchmarks.field $(ARGS)

bench-scale: $(VENV)/test.installed
	@$(BIN)/python -m benchmarks.scale $(ARGS)

lint-fast: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache

lint: lint-fast
	$(BIN)/mypy
	@if command -v npm >/dev/null || [ "$(CI)" = true ]; then $(MAKE) --no-print-directory lint-js; \
	else echo "Skipped eslint and tsc, which need Node.js."; fi

lint-js: $(VENV)/test.installed
	test -d labextension/node_modules || npm --prefix labextension ci --ignore-scripts
	npm --prefix labextension run --silent lint

system-packages:
	@if [ "$$(id -u)" = 0 ] && [ -f /etc/debian_version ] && ! { command -v chromium && command -v bwrap; } >/dev/null; then \
	    apt-get update -q && DEBIAN_FRONTEND=noninteractive \
	    apt-get install -qy --no-install-recommends $(SYSTEM_PACKAGES); \
	fi

$(VENV)/torch.installed:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile $(TORCH)
	touch $@

$(VENV)/pythons.installed: $(VENV)/torch.installed
	for minor in $(MINORS); do \
	    if [ ! -e $(BIN)/python$$minor ] && PYENV_VERSION=$$minor python$$minor -m venv $(VENV)/$$minor 2>/dev/null; then \
	        $(VENV)/$$minor/bin/pip install --quiet ipykernel || exit; \
	    fi; \
	done
	touch $@

$(VENV)/demo.installed: pyproject.toml $(VENV)/torch.installed
	SPMD_LABEXTENSION=skip $(BIN)/pip install --quiet --no-compile --editable .
	$(COMPILE)
	touch $@

$(VENV)/lab.installed $(VENV)/test.installed: $(VENV)/%.installed: pyproject.toml $(VENV)/torch.installed \
        hatch_build.py kernelspec/kernel.json jupyter-config/jupyter_spmd.json $(LABEXTENSION)
	$(BIN)/pip install --quiet --no-compile --editable '.[$*]'
	$(COMPILE)
	touch $@

$(FRAMEWORKS)/installed: pyproject.toml
	$(PYTHON) -m venv $(FRAMEWORKS)
	SPMD_LABEXTENSION=skip $(FRAMEWORKS)/bin/pip install --quiet --no-compile \
	    $(TORCH) --editable '.[frameworks]'
	touch $@

$(BENCH)/installed: pyproject.toml
	$(PYTHON) -m venv $(BENCH)
	SPMD_LABEXTENSION=skip $(BENCH)/bin/pip install --quiet $(TORCH) --editable '.[bench]'
	touch $@
