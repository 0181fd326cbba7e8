PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
CONSTRAINTS ?= constraints.txt
PIP_FLAGS ?= --quiet $(CONSTRAINTS:%=--constraint %)
OUT ?= results/gpu-check
PUBLISHED = results/published
# Where the packages are already installed: make study SETUP= RUN=python3
SETUP ?= $(VENV)/.installed
RUN ?= $(BIN)/python
ROPEBENCH = $(RUN) -m ropebench
JOBS ?= 2
SEEDS ?= 0 1 2

.PHONY: sweep test test-newest test-servers test-llama-server compile-check gpu-check architectures published study searches extensions benchmarks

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

# The same checks in a fresh environment, under the newest versions that pyproject.toml allows.
test-newest:
	rm -rf .venv-newest
	$(MAKE) test VENV=.venv-newest CONSTRAINTS=

# Exports and `verify` on real servers, which micromamba installs into .servers/. The tests start and stop them.
SERVERS ?= $(CURDIR)/.servers
SERVER_TESTS = PATH="$(SERVERS)/llama.cpp/bin:$(SERVERS)/ollama/bin:$$PATH" $(BIN)/pytest -q tests/test_real_servers.py
test-servers: $(VENV)/.installed-dev $(SERVERS)/llama.cpp/bin/llama-server $(SERVERS)/ollama/bin/ollama
	$(SERVER_TESTS)

test-llama-server: $(VENV)/.installed-dev $(SERVERS)/llama.cpp/bin/llama-server
	$(SERVER_TESTS) -k "not ollama"

$(SERVERS)/llama.cpp/bin/llama-server:
	micromamba create -q -y -p "$(SERVERS)/llama.cpp" -c conda-forge 'llama.cpp=9222=cpu*'

$(SERVERS)/ollama/bin/ollama:
	micromamba create -q -y -p "$(SERVERS)/ollama" -c conda-forge 'ollama=0.24.0=cpu*'

# A tiny random model of every rotary architecture in the installed Transformers, against plain Transformers.
architectures: $(if $(SETUP),$(VENV)/.installed-dev)
	$(RUN) -m benchmarks.architectures --out $(PUBLISHED)/architectures.csv

# Compile every variant of the kernels for both architectures. Needs no GPU.
compile-check: $(VENV)/.installed-dev
	COMPILE_EVERYTHING=1 $(BIN)/pytest -q -n 2 tests/test_compilation.py

# The GPU's tests and timings, and a short run of each command. Installs nothing and needs no network. A failed step does not stop the rest.
gpu-check:
	$(PYTHON) -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'gpu-check needs a CUDA GPU.')"
	mkdir -p "$(OUT)"
	failed=0; \
	$(PYTHON) -m pytest -q -n 8 -m kernels --tb=short > "$(OUT)/tests.txt" || failed=1; tail -n 20 "$(OUT)/tests.txt"; \
	$(PYTHON) -m ropebench sweep --device cuda --kernel fused --methods ntk,yarn --lengths 2k..32k --out "$(OUT)/sweep" || failed=1; \
	$(PYTHON) -m ropebench sweep --device cuda --methods yarn,dca --lengths 4k --tasks ruler --samples 2 --out "$(OUT)/questions" || failed=1; \
	$(PYTHON) -m ropebench search --device cuda --length 8k --budget 40 --samples 3 --out "$(OUT)/search" || failed=1; \
	$(PYTHON) -m ropebench train --device cuda --preset quick --steps 100 --out "$(OUT)/trained" || failed=1; \
	$(PYTHON) -m ropebench extend --device cuda --length 8k --steps 20 --samples 3 --out "$(OUT)/extended" || failed=1; \
	$(PYTHON) -m ropebench kernel-bench --device cuda --out "$(OUT)/kernels" || failed=1; \
	$(PYTHON) -m benchmarks.kernel_targets "$(OUT)/kernels" || failed=1; \
	$(PYTHON) -m ropebench plot "$(OUT)" > /dev/null || failed=1; \
	exit $$failed

# The published runs that need no download and no GPU.
EIGHT_NEEDLES = --device cpu --samples 6 --targets 512 --needles 8
published: $(VENV)/.installed
	$(BIN)/ropebench sweep --device cpu --methods ntk,yarn --lengths 2k..32k --out $(PUBLISHED)/default
	$(BIN)/ropebench sweep --device cpu --lengths 2k..16k --span 32k --samples 13 --out $(PUBLISHED)/all-spans
	$(BIN)/ropebench sweep --device cpu --methods yarn --tasks text --lengths 32k --samples 13 --out $(PUBLISHED)/all-spans
	$(BIN)/ropebench sweep --device cpu --lengths 2k..16k --samples 30 --out $(PUBLISHED)/all-spans-16k
	$(BIN)/ropebench sweep --device cpu --methods yarn,rerope,self-extend,jet-long,dca,lampe,dpe --lengths 2k..16k \
		--samples 6 --out $(PUBLISHED)/position-maps
	$(BIN)/ropebench sweep $(EIGHT_NEEDLES) --methods none,yarn --bases 1e4,1e5,1e6 --lengths 2k..16k --out $(PUBLISHED)/bases
	$(BIN)/ropebench sweep $(EIGHT_NEEDLES) --methods linear,ntk,yarn,self-extend --lengths 2k..8k --out $(PUBLISHED)/bundled-8k
	$(BIN)/ropebench recommend --device cpu --length 8k --out $(PUBLISHED)/recommend-8k
	$(BIN)/ropebench kernel-bench --device cpu --out $(PUBLISHED)/kernels-cpu
	$(BIN)/ropebench kernel-bench --device cpu --work alibi --lengths 32k --heads 32 --dtypes float32 --out $(PUBLISHED)/kernels-cpu-alibi
	$(BIN)/ropebench decay --device cpu --model bundled --length 8k --out $(PUBLISHED)/attention
	$(BIN)/ropebench plot $(PUBLISHED)

# Eight encodings, five bases, and zero-shot against fine-tuned scaling. Repeat it to resume.
comma := ,
STUDY_TRAIN = $(ROPEBENCH) train --preset study --head-dim 32 --length 256 --jobs $(JOBS) --out checkpoints/study \
	--seed $(subst $() ,$(comma),$(SEEDS))
STUDY_SWEEP = $(ROPEBENCH) sweep --lengths 256..2k --samples 16 --out results/study
study: $(SETUP)
	$(STUDY_TRAIN) --position rope --base 10,100,1e3,1e4,1e6
	$(STUDY_TRAIN) --position p-rope,learnable-rope,alibi,nope,drope,sinusoidal,learned
	for seed in $(SEEDS); do \
		$(ROPEBENCH) train --from checkpoints/study/rope-1e4-seed$$seed --method linear,ntk,yarn --length 1k --batch 2 \
			--seed $$seed --jobs $(JOBS) --out checkpoints/study-tuned || exit; \
	done
	$(STUDY_SWEEP) --model checkpoints/study --methods yarn > /dev/null
	$(STUDY_SWEEP) $(SEEDS:%=--model checkpoints/study/rope-1e4-seed%) --methods linear,ntk,yarn --factors 4 > /dev/null
	$(STUDY_SWEEP) --model checkpoints/study-tuned --methods none
	$(ROPEBENCH) plot results/study

# Searches on the bundled model, each beside YaRN at 1 and 2 times length / trained length.
LENGTHS ?= 16 32
searches: $(SETUP)
	for seed in $(SEEDS); do for k in $(LENGTHS); do \
		shared="--samples 6 --seed $$seed --out results/search/bundled-$${k}k-seed$$seed"; \
		$(ROPEBENCH) search --length $${k}k $$shared > /dev/null || exit; \
		$(ROPEBENCH) sweep --lengths $${k}k --methods yarn --factors $$((k / 2)),$$k $$shared || exit; \
	done; done

# The measurements of extend. Repeat it to resume. BOOKS is a folder of long texts.
BOOKS ?= books
extensions: $(if $(SETUP),$(VENV)/.installed-dev)
	$(RUN) -m benchmarks.extend pythia-8k --books $(BOOKS) --seeds $(subst $() ,$(comma),$(SEEDS))
	$(RUN) -m benchmarks.extend bundled-16k pythia-8k-unweighted smollm2-16k --books $(BOOKS)
	$(RUN) -m benchmarks.extend pythia-16k pythia-32k --books $(BOOKS) --methods yarn
	$(RUN) -m benchmarks.extend pythia-8k-full --books $(BOOKS) --minutes 150

# Beside Transformers. Run nothing else meanwhile.
benchmarks: $(if $(SETUP),$(VENV)/.installed-dev)
	$(RUN) -m benchmarks.whole_sweep
	$(RUN) -m benchmarks.whole_sweep --samples rounds --peers tuned
	$(RUN) -m benchmarks.forward_passes
	$(RUN) -m benchmarks.forward_passes --dtype bfloat16
	$(RUN) -m benchmarks.training
	$(RUN) -m benchmarks.start_up
	$(RUN) -m benchmarks.sizes

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(BIN)/pip install $(PIP_FLAGS) -e .
	touch $@

$(VENV)/.installed-dev: pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(BIN)/pip install $(PIP_FLAGS) -e '.[dev]'
	touch $@ $(VENV)/.installed
