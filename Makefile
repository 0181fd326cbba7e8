PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
OUT ?= results/gpu-check
PUBLISHED = results/published

.PHONY: sweep test compile-check gpu-check published

# Set up, run the default sweep, and draw it.
sweep: $(VENV)/.installed
	$(BIN)/ropebench sweep --methods ntk,yarn --lengths 2k..32k
	$(BIN)/ropebench plot results/

# Set up, lint, type-check and test.
test: $(VENV)/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2

# Compile every variant of the kernels for both architectures. Needs no GPU.
compile-check: $(VENV)/.installed-dev
	COMPILE_EVERYTHING=1 $(BIN)/pytest -q -n 2 tests/test_compilation.py

# The GPU's tests, timings and sweep. Installs nothing and needs no network. A failed step does not stop the rest.
gpu-check:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'gpu-check needs a CUDA GPU.')"
	mkdir -p "$(OUT)"
	failed=0; \
	$(PYTHON) -m pytest -q -n 8 -m kernels --tb=short > "$(OUT)/tests.txt" || failed=1; tail -n 20 "$(OUT)/tests.txt"; \
	$(PYTHON) -m ropebench sweep --device cuda --kernel fused --methods ntk,yarn --lengths 2k..32k --out "$(OUT)/sweep" || failed=1; \
	$(PYTHON) -m ropebench kernel-bench --device cuda --out "$(OUT)/kernels" || failed=1; \
	$(PYTHON) -m ropebench plot "$(OUT)" > /dev/null || failed=1; \
	exit $$failed

# The published runs that need no download and no GPU.
published: $(VENV)/.installed
	$(BIN)/ropebench sweep --device cpu --methods ntk,yarn --lengths 2k..32k --out $(PUBLISHED)/default
	$(BIN)/ropebench sweep --device cpu --methods none,yarn --bases 1e4,1e5,1e6 --lengths 2k..16k --out $(PUBLISHED)/bases
	$(BIN)/ropebench sweep --device cpu --methods yarn,rerope,self-extend,jet-long --out $(PUBLISHED)/two-window
	$(BIN)/ropebench sweep --device cpu --methods linear,ntk,yarn,self-extend --lengths 2k..8k --out $(PUBLISHED)/bundled-8k
	$(BIN)/ropebench kernel-bench --device cpu --out $(PUBLISHED)/kernels-cpu
	$(BIN)/ropebench kernel-bench --device cpu --work alibi --lengths 32k --heads 32 --dtypes float32 --out $(PUBLISHED)/kernels-cpu-alibi
	$(BIN)/ropebench plot $(PUBLISHED)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -e '.[dev]'
	touch $@ $(VENV)/.installed
