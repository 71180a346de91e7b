PYTHON ?= python3
BIN := .venv/bin
CUDA ?= 13
ARCHS ?= sm_80 sm_89 sm_90 sm_100
CUDA12_HOME ?= $(CURDIR)/.venv/cuda12
BUILD = $(BIN)/epsim build --cuda $(CUDA) --arch $$arch

.PHONY: demo test lint docs installs generated kernels kernels-cu12 kernels-engram

demo: .venv/core
	@$(BIN)/epsim plan --model deepseek-v3 --topology nvl72 --topology h200-ib --topology l20-pcie --gpus 64 \
	    --target-ms 50 --price nvl72=6 --price h200-ib=2.6 --price l20-pcie=0.7
	@echo
	@$(BIN)/epsim run demo/doorbell_hang

test: .venv/dev
	$(BIN)/pytest -q -n 2 --dist worksteal

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/dev
	$(BIN)/pytest -q -n 2 tests/manual.py

installs:
	PYTHON=$(PYTHON) .ci/installs

generated: .venv/dev
	$(BIN)/epsim list --markdown > docs/libraries.md
	$(BIN)/python -m tests.promises

# This needs nvcc, but no GPU. It builds each architecture with NVSHMEM, and Ampere and Ada also without it.
# Later architectures also get the Engram fetch kernel.
kernels: .venv/core
	$(BIN)/epsim fetch --cuda $(CUDA) nvshmem==3.4.5 nccl==2.32.3
	set -e; for arch in $(ARCHS); do \
	    case $$arch in \
	        sm_8?) $(BUILD) --nvshmem 3.4.5; $(BUILD) --nvshmem none;; \
	        *) $(BUILD) --nvshmem 3.4.5 --nccl 2.32.3;; \
	    esac; \
	done

# This builds DeepEP's own Engram kernels against both versions of NCCL.
kernels-engram: .venv/core
	$(BIN)/epsim fetch deepep==2.1.0 deepep==2.5.0 nccl==2.31.2 nccl==2.32.3
	$(BIN)/epsim build --nvshmem none --engram doorbell/deepep_versions

# This builds sm_90 against the cu12 wheels. Their nvcc wheel holds only ptxas, so the compiler is conda-forge's.
kernels-cu12: .venv/core
	test -x $(CUDA12_HOME)/bin/nvcc || micromamba create -q -y -p $(CUDA12_HOME) -c conda-forge cuda-nvcc=12.9
	CUDA_HOME=$(CUDA12_HOME) $(MAKE) kernels CUDA=12 ARCHS=sm_90

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --disable-pip-version-check -e '.[test]'
	@touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --disable-pip-version-check -e '.[dev]'
	@touch $@ .venv/core
