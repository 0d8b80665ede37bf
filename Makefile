PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all lint bench calibrate

demo: .venv/has-product
	$(BIN)/npuloop demo

test: .venv/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 4

test-all: .venv/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m ""

lint: .venv/has-test .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/npuloop bench

calibrate: .venv/has-plot
	$(BIN)/npuloop calibrate measurements/ops.csv --fresh -o device/chips
	$(BIN)/python measurements/report.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-product: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --disable-pip-version-check -e .
	@touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q --disable-pip-version-check -e ".[$*]"
	@touch $@
