PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint kernels

demo: .venv/core
	@$(BIN)/epsim run demo/deepseek_v3_decode
	@echo
	@$(BIN)/epsim run demo/doorbell_hang

test: .venv/dev
	$(BIN)/pytest -q -n 2

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Needs nvcc, and no GPU.
kernels: .venv/core
	$(BIN)/pip install -q nvidia-nvshmem-cu13==3.4.5
	$(BIN)/epsim build --arch sm_90

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --disable-pip-version-check -e '.[test]'
	@touch $@

.venv/dev: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --disable-pip-version-check -e '.[dev]'
	@touch $@ .venv/core
