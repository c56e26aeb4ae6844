# `make bench ARGS=--help` lists the options and the other benchmarks.
.PHONY: bench bench-all

bench: install
	$(BIN)/python -m bench $(ARGS)

# Every benchmark that needs no vLLM. It redraws the chart in docs/.
bench-all: install
	$(BIN)/python -m bench --chart docs/performance.png
	for name in routes turns ready fleet memory soak long-prompt overload capacity key-share flood chaos routing loops; \
		do $(BIN)/python -m bench $$name || exit; done
