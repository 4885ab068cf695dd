PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo test lint

demo: $(VENV)/.installed
	fmengine demo

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 pytest -n 2 --dist worksteal

lint: $(VENV)/.installed-dev
	ruff check .
	ruff format --check .
	mypy

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml setup.py | $(VENV)/bin/python
	$(VENV)/bin/pip install -e .
	touch $@

# The tests also compile every kernel under the oldest Triton that we support.
$(VENV)/.installed-dev: pyproject.toml setup.py | $(VENV)/bin/python
	$(VENV)/bin/pip install -e '.[dev]'
	$(VENV)/bin/pip install --no-deps --upgrade --target $(VENV)/triton-3.6 'triton==3.6.*'
	touch $@ $(VENV)/.installed
