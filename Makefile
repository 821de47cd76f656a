PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# The set-up compiles no bytecode. Where containers forbid writing it, every process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

NATIVE_SOURCES := $(shell find csrc -type f) $(shell find tests/emulation -name "*pp")
PACKAGE_SOURCES := pyproject.toml setup.py CMakeLists.txt $(filter csrc/%,$(NATIVE_SOURCES))
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile

# Each target installs only what it needs. These files say what is there.
PACKAGE := $(VENV)/package-installed
INSTALLED := $(VENV)/lazygraph-installed
MODELS := $(VENV)/models-installed
LINTERS := $(VENV)/linters-installed

.PHONY: demo test test-slow test-stand-in test-all lint format sanitize gpu-check install-check install clean

demo: $(PACKAGE)
	KINETO_LOG_LEVEL=6 TORCH_CPP_LOG_LEVEL=ERROR $(BIN)/python examples/demo.py
	$(BIN)/lazygraph bench

# One thread for each worker, or torch's idle ones would spin on the cores of the others.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal

test: $(INSTALLED)
	$(PYTEST) -m "not slow"

test-slow: $(INSTALLED) $(MODELS)
	LAZYGRAPH_NEEDS_MODELS=1 $(PYTEST) -m slow

# The tests for a GPU, on a stand-in for two of them.
test-stand-in: $(INSTALLED) $(MODELS)
	LAZYGRAPH_NEEDS_MODELS=1 $(PYTEST) -p tests.emulation.stand_in --gpu -m gpu

test-all: $(MODELS) test test-slow

lint: $(INSTALLED) $(LINTERS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

format: $(LINTERS)
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE_SOURCES)

sanitize: $(INSTALLED)
	bash .ci/sanitize $(BIN)/python

# GPU machines are often offline, so a Python that already has what the check needs is used as it is.
GPU_NEEDS := filelock hypothesis nanobind pytest rich setuptools torch triton typer
gpu-check:
	@nvidia-smi --list-gpus || { echo "make gpu-check needs an NVIDIA GPU, and found none." >&2; exit 1; }
	@if $(PYTHON) -c "$(foreach name,$(GPU_NEEDS),import $(name);) assert torch.cuda.is_available()" 2>/dev/null \
		&& command -v cmake ninja >/dev/null; \
	then bash .ci/gpu-check $(PYTHON); \
	else $(MAKE) install && bash .ci/gpu-check $(BIN)/python; fi

install-check:
	$(PYTHON) .ci/install/check.py

install: $(INSTALLED)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(PACKAGE): $(PACKAGE_SOURCES) | $(BIN)/pip
	$(PIP_INSTALL) --constraint requirements-dev.txt --editable ".[plot]"
	touch $@

$(VENV)/requirements-installed: requirements-dev.txt | $(BIN)/pip
	$(PIP_INSTALL) --requirement requirements-dev.txt
	touch $@

$(INSTALLED): $(VENV)/requirements-installed $(PACKAGE_SOURCES)
	$(PIP_INSTALL) --no-build-isolation --editable ".[alignn,aselmdb,excel,parquet,peers,plot,test]"
	touch $@ $(PACKAGE)

$(LINTERS): requirements-lint.txt | $(BIN)/pip
	$(PIP_INSTALL) --requirement requirements-lint.txt
	touch $@

# Published weights are tested against these releases' own code, each in a folder of its own.
OLD_ALIGNN := 2023.5.3 2024.5.27 2025.4.1

# MACE pins an e3nn that NequIP and SevenNet refuse. With seeded weights it runs under theirs.
$(MODELS): requirements-models.txt | $(INSTALLED)
	$(PIP_INSTALL) --requirement requirements-models.txt
	$(PIP_INSTALL) --no-deps "mace-torch==0.3.17; python_version >= '3.11'"
	for release in $(OLD_ALIGNN); do \
		$(PIP_INSTALL) --no-deps --upgrade \
			--target $(VENV)/alignn-releases/$$release alignn==$$release || exit 1; \
	done
	touch $@

clean:
	rm -rf build dist *.egg-info lazygraph/*.so $(INSTALLED) $(PACKAGE)

include oldest.mk
