# `make demo` and `make test` install all that they need into .venv.
# For another torch: make demo TORCH="torch==2.5.1 --index-url https://download.pytorch.org/whl/cu124"
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install
CLASSIC := .conda
CONDA ?= $(shell command -v micromamba || command -v mamba || echo conda)
# The tests' models are small, so one process per core beats one thread per core.
PYTEST = OMP_NUM_THREADS=1 $(1)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: install demo test test-quick test-classic test-onedl test-gpu lint

install: $(VENV)/installed

demo: install
	$(BIN)/wlu demo

test: lint
	$(call PYTEST,$(BIN))

test-quick: lint
	$(call PYTEST,$(BIN)) -m "not slow"

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Fails, rather than skips, where torch sees no GPU.
test-gpu: $(VENV)/installed-dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
	$(BIN)/python -m pytest -k "cuda or amp"
	$(BIN)/wlu benchmark $(MODEL) --device cuda --json work_dirs/benchmark_cuda.json --overwrite

test-classic: $(CLASSIC)/installed
	$(call PYTEST,$(CLASSIC)/bin)

test-onedl:
	$(MAKE) VENV=.venv-onedl STACK=--onedl .venv-onedl/installed-dev
	$(call PYTEST,.venv-onedl/bin)

$(VENV)/installed: pyproject.toml setup.py tools/install_mmcv.py
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(TORCH)
	$(INSTALL) --editable ".[onnx]"
	$(BIN)/python tools/install_mmcv.py $(STACK)
	touch $@

$(VENV)/installed-dev: $(VENV)/installed
	$(INSTALL) --editable ".[dev]"
	touch $@

$(CLASSIC)/installed: environment.yml pyproject.toml setup.py
	rm -rf $(CLASSIC)
	$(CONDA) env create --yes --prefix $(CURDIR)/$(CLASSIC) --file environment.yml
	$(CLASSIC)/bin/python -m pip install --no-deps --editable .
	$(CLASSIC)/bin/python -m pip install onnx onnxruntime "numpy<2"
	touch $@
