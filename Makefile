# Each target makes its own environment in .venv. PYTHON=python3.13 chooses the interpreter.
PYTHON ?= python3
VENV ?= .venv

.PHONY: study test lint gpu-check

study: $(VENV)/.product
	$(VENV)/bin/python train.py -m init=he,nox,xavier,plutonian,self_root activation=relu,swish,tanh
	$(VENV)/bin/python scripts/analyze.py

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest -q -n 3 --dist worksteal

lint: $(VENV)/.lint
	$(VENV)/bin/python -m ruff check .
	$(VENV)/bin/python -m ruff format --check .
	$(VENV)/bin/python -m mypy
	$(VENV)/bin/lint-imports --no-cache --no-logo

gpu-check: $(VENV)/.test $(VENV)/.bench
	@echo '```'
	-@$(VENV)/bin/python -m pytest -q tests/backends/test_replay.py tests/backends/test_gpu.py -m gpu --tb=short
	-@$(VENV)/bin/python scripts/benchmark.py --parts gpu host --repeats 1
	@echo '```'

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.product: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -e .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python -m pip install -e ".[$*]"
	touch $@
