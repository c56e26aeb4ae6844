PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
TWO_PROCESSES := -n 2 --dist loadgroup --no-loadscope-reorder

.PHONY: install run test test-full lint

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e '.[local,ctranslate2,tracing,dev]'
	touch $@

run: install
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
