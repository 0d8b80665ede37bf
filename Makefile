PYTHON ?= python3
VENV := .venv

version_of = $(shell $(1) -c 'import sys; print("%d.%d" % sys.version_info[:2])')
VERSION := $(call version_of,$(PYTHON))

# If PYTHON is given, and another version of Python made .venv, use a second environment.
ifneq ($(origin PYTHON),file)
  ifeq ($(VERSION),)
    $(error cannot run PYTHON=$(PYTHON))
  endif
  ifneq ($(wildcard .venv/bin/python),)
    ifneq ($(call version_of,.venv/bin/python),$(VERSION))
      VENV := .venv-$(VERSION)
    endif
  endif
endif

BIN := $(VENV)/bin
OLDEST := .venv-$(VERSION)-oldest
PAGE := tools/traces/exports/page
INSTALL := pip install -q --disable-pip-version-check
PYTEST := pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-all test-torch test-oldest lint bench bench-job calibrate

demo: $(VENV)/has-product
	$(BIN)/npuloop demo

test: $(VENV)/has-test
	$(BIN)/$(PYTEST)

test-all: $(VENV)/has-test
	$(BIN)/$(PYTEST) -m ""
	$(MAKE) test-torch TORCH=2.10
	$(MAKE) test-torch TORCH=2.14

# The tests of the torch front end on another version of torch, in an environment of its own.
test-torch: .venv-torch-$(TORCH)/has-torch
	.venv-torch-$(TORCH)/bin/$(PYTEST) tests/tools/pytorch

test-oldest: $(OLDEST)/has-floors
	$(OLDEST)/bin/$(PYTEST) -m ""

lint: $(VENV)/has-test $(VENV)/has-lint $(VENV)/has-script-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(VENV)/node_modules/.bin/tsc -p $(PAGE)/script
	$(VENV)/node_modules/.bin/biome ci --error-on-warnings $(PAGE)

bench: $(VENV)/has-bench $(VENV)/has-torch
	$(BIN)/npuloop bench

bench-job: $(VENV)/has-torch
	$(BIN)/npuloop bench --job examples/fsdp_llama.py --rounds 3

calibrate: $(VENV)/has-plot
	$(BIN)/npuloop calibrate measurements/ops.csv measurements/steps.csv --fresh -o device/chips
	$(BIN)/python measurements/report.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-product: pyproject.toml | $(BIN)/python
	$(BIN)/$(INSTALL) -e .
	@touch $@

# The checkers of the timeline page's script. Only they need Node.js.
$(VENV)/has-script-tools: Makefile | $(BIN)/python
	npm install --silent --no-package-lock --prefix $(VENV) typescript@5.9 @biomejs/biome@2.3
	@touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/$(INSTALL) -e ".[$*]"
	@touch $@

.venv-torch-%/has-torch: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/$(INSTALL) "torch==$*.*" transformers accelerate -e ".[test]"
	@touch $@

# Each "name>=version" in pyproject.toml becomes the constraint name==version.
$(OLDEST)/has-floors: pyproject.toml
	$(PYTHON) -m venv --clear $(OLDEST)
	grep -oE '"[A-Za-z0-9_.-]+ *>= *[0-9.]+' $< | sed 's/"//; s/>=/==/' > $(OLDEST)/floors.txt
	$(OLDEST)/bin/$(INSTALL) -c $(OLDEST)/floors.txt -e ".[test]"
	@touch $@
