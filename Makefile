# Every target sets up what it needs in .venv. None needs a GPU, a driver or a CUDA toolkit.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n auto --dist worksteal
NATIVE_SOURCES := $(shell find tcsched -name '*.cpp' -o -name '*.h')
# The tests start hundreds of Python processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow test-full test-conformance test-peers test-relay test-install pack tuning-logs lint clean

install: .venv/.native

.venv/.dev: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

.venv/.native: .venv/.dev setup.py $(NATIVE_SOURCES)
	$(BIN)/python setup.py --quiet build_ext --inplace
	touch $@

.venv/.tests .venv/.peers .venv/.models: .venv/.%: .venv/.native
	$(BIN)/python -m pip install --quiet --editable '.[dev,$*]'
	touch $@

demo: install
	$(BIN)/python tutorials/demo.py

test: .venv/.tests
	$(PYTEST) -m 'not (conformance or full or install or peers or relay or slow)'

test-slow: .venv/.tests
	$(PYTEST) -m 'slow and not full'

test-full: .venv/.models .venv/.peers
	$(PYTEST) -m 'not (conformance or install or (peers and not full) or relay)'

test-conformance: .venv/.tests
	$(PYTEST) -m conformance

test-peers: .venv/.peers
	$(PYTEST) -m 'peers and not full'

test-install: install
	$(PYTEST) -m install tests/install

pack: .venv/.models
	$(BIN)/python -m benchmarks.pack --gpu h100 --output pack.pyz

tuning-logs: .venv/.models
	$(BIN)/python -m benchmarks.tuning_logs

test-relay: install
	tests/relay/run.sh

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

clean:
	rm -rf .venv .venv-* build dist
