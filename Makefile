PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
# The tests start many processes, and each would compile our source again.
unexport PYTHONDONTWRITEBYTECODE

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
# pip would compile bytecode on one core, and for other packages' tests too. A few files are for a later Python.
$(VENV)/.installed-dev: pyproject.toml setup.py | $(VENV)/bin/python
	$(VENV)/bin/pip install --no-compile -e '.[dev]'
	$(VENV)/bin/pip install --no-compile --no-deps --upgrade --target $(VENV)/triton-3.6 'triton==3.6.*'
	-$(VENV)/bin/python -m compileall -qq -j 0 -x '/tests?/' $(VENV)/lib
	touch $@ $(VENV)/.installed
