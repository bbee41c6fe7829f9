PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install serve test lint bench test-gpu bench-gpu constraints

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

serve: install
	exec $(BIN)/sameseed serve $(ARGS)

test: install
	$(BIN)/pytest $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

# Pins what .venv holds, but for what torch pins itself, which differs between its builds.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+[a-z0-9.]*$$//' | grep -viE '^(triton|nvidia-|cuda-)' > constraints.txt
