PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SERVABLE := .venv/.servable
# What the GPU report needs beside torch, Triton and transformers.
GPU_PACKAGES := msgspec llguidance
GPU_MACHINE ?= x86_64
OLDER_TRITONS := 3.6.0 3.7.1 3.8.0

.PHONY: install serve lint constraints test test-processors test-interpreter test-compilation test-older-tritons
.PHONY: test-triton-floor test-gpu bench bench-gpu gpu-report gpu-wheels

install: $(INSTALLED)

# pip would compile on one core. A few of the packages' files are for other Pythons, and do not compile.
# Serving installs no test package: each of Ray's processes would import pandas if it found it.
$(INSTALLED): EXTRAS := [dev]
$(INSTALLED) $(SERVABLE): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.$(EXTRAS)'
	$(BIN)/python -m compileall -qq -j0 -x /tests/ .venv/lib || true
	touch $@ $(SERVABLE)

serve: $(SERVABLE)
	exec $(BIN)/sameseed serve $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

# These two use the machine's own Python, and need neither a network nor an installation of sameseed.
test-gpu:
	$(PYTHON) -m pytest tests/kernels/gpu/device $(ARGS)

gpu-report:
	test ! -d .gpu-wheels || $(PYTHON) -m pip install --quiet --no-index --find-links .gpu-wheels --no-deps \
		--upgrade --target .gpu-packages $(GPU_PACKAGES)
	PYTHONPATH=.gpu-packages:$$PYTHONPATH $(PYTHON) -m benchmarks.gpu $(ARGS)

bench-gpu: gpu-report

# Run this where there is a network, and take .gpu-wheels along with the checkout.
gpu-wheels:
	for version in 3.11 3.12 3.13 3.14; do \
		$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --constraint constraints.txt \
			--python-version $$version $(foreach glibc,17 28 31,--platform manylinux_2_$(glibc)_$(GPU_MACHINE)) \
			--dest .gpu-wheels $(GPU_PACKAGES) || exit; \
	done

test-processors: install
	$(BIN)/pytest --numprocesses 2 tests/kernels/cpu/check_processors.py

test-interpreter: install
	$(BIN)/pytest -q -p no:cacheprovider tests/kernels/gpu/check_interpreter.py

test-compilation: install
	$(BIN)/pytest -q -p no:cacheprovider tests/kernels/gpu/check_compilation.py tests/kernels/gpu/check_shard_sums.py

# Each Triton that we allow has another compiler, and .venv holds only the newest.
test-older-tritons: $(OLDER_TRITONS:%=test-triton-%)

test-triton-%: install
	test -d .triton-$*/triton || $(BIN)/pip install --quiet --no-deps --target .triton-$* triton==$*
	PYTHONPATH=.triton-$* $(BIN)/pytest -q -p no:cacheprovider tests/kernels/gpu/check_compilation.py

test-triton-floor: test-triton-$(firstword $(OLDER_TRITONS))

# Pins what .venv holds, but for what torch pins itself, which differs between its builds.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+[a-z0-9.]*$$//' | grep -viE '^(triton|nvidia-|cuda-)' > constraints.txt
