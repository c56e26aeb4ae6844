PYTHON ?= python3
# PyPI's torch for Linux is the CUDA build, which is several GB larger. So a machine with no GPU takes the CPU build from
# PyTorch's index, if that answers. Set TORCH_INDEX_URL for another index, or leave it empty for PyPI's build.
TORCH_CPU_INDEX := https://download.pytorch.org/whl/cpu
TORCH_INDEX_URL ?= $(shell $(PYTHON) deploy/torch_index.py '$(TORCH_CPU_INDEX)')
BIN := .venv/bin
INSTALLED := .venv/.installed
INSTALLED_TO_SERVE := .venv/.installed-to-serve
REQUIREMENTS := pyproject.toml constraints.txt constraints-local.txt
PIP_INSTALL = $(BIN)/pip install -c constraints-local.txt $(foreach url,$(TORCH_INDEX_URL),--extra-index-url '$(url)')
TWO_PROCESSES := -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: install run test test-full lint

install: $(INSTALLED)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

$(INSTALLED): $(REQUIREMENTS) | $(BIN)/pip
	$(PIP_INSTALL) -e '.[local,ctranslate2,tiktoken,mistral,tracing,dev]'
	touch $@ $(INSTALLED_TO_SERVE)

$(INSTALLED_TO_SERVE): $(REQUIREMENTS) | $(BIN)/pip
	$(PIP_INSTALL) -e '.[local]'
	touch $@

run: $(INSTALLED_TO_SERVE)
	$(BIN)/gateway serve $(ARGS)

test: install
	$(BIN)/pytest -m 'not full' $(TWO_PROCESSES) $(ARGS)

test-full: install
	$(BIN)/pytest $(TWO_PROCESSES) $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

include bench/bench.mk deploy/image.mk
