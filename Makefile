# Each target installs what it needs into $(VENV). Choose another Python or folder with, say,
#   make test PYTHON=python3.12 VENV=.venv-3.12
PYTHON ?= python3
VENV ?= .venv
# `make interop` has an environment of its own, since Gemma brings TensorFlow and needs Python 3.12.
INTEROP_PYTHON ?= python3.12
INTEROP_VENV ?= .venv-interop
# So has its check against PEFT, which brings PyTorch.
PEFT_VENV ?= .venv-peft
# So have MaxText, and tunix with Haiku and Keras: each needs another JAX.
MAXTEXT_VENV ?= .venv-maxtext
TUNIX_VENV ?= .venv-tunix
# So has `make gpu`, since JAX's CUDA plugin takes 4.5 GB.
GPU_VENV ?= .venv-gpu
# And the benchmark against TransformerLens.
LENS_VENV ?= .venv-lens
# `make random-edits` goes on where it stopped. The log is named after the code that is checked, so a change starts anew.
SEEDS ?= 0:2000
JOBS ?= 2
RANDOM_LOG ?= build/random-edits-$(firstword $(shell find yax_nb tests/support -name '*.py' | sort | xargs cat | cksum)).log

# uv installs no bytecode. Without any, each process of the tests would compile JAX anew.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(VENV)/bin
# circuits.ipynb takes minutes on the real GPT-2. Run it with `make notebook-circuits`.
NOTEBOOKS := $(filter-out circuits,$(basename $(notdir $(wildcard notebooks/*.ipynb))))

PACKAGE := $(shell find yax_nb -type f -not -name '*.pyc')

# Runs a copy in build/, so that what it writes lands there, and leaves the notebook with its outputs and a page.
# With no widget state stored, each widget shows its static fallback.
define execute
	mkdir -p build
	cp notebooks/$(1).ipynb build/running-$(1).ipynb
	$(BIN)/python -m nbconvert --execute --inplace --ExecutePreprocessor.store_widget_state=False build/running-$(1).ipynb
	mv build/running-$(1).ipynb build/$(1).ipynb
	$(BIN)/python -m nbconvert --to html build/$(1).ipynb
endef

# Makes an environment with the package and a file of requirements.
define install_beside
	test -x $(1)/bin/python || $(INTEROP_PYTHON) -m venv $(1)
	$(BIN)/uv pip install --quiet --python $(1)/bin/python --editable . --requirement $(2)
	@touch $@
endef

.PHONY: help quickstart lab test test-optimised random-edits weight-uses interop interop-maxtext interop-tunix interop-peft interop-readme lint notebooks docs bundle benchmarks benchmark-lens gpu clean
.PRECIOUS: $(VENV)/.has-%

help: ## list these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1 /p' Makefile | while read -r name job; do printf 'make %-14s %s\n' "$$name" "$$job"; done

quickstart: $(VENV)/.has-notebook ## run notebooks/quickstart.ipynb; leave its page and picture in build/
	$(call execute,quickstart)
	@echo "Open build/quickstart.html and build/model.svg. For the live widget: make lab"

lab: $(VENV)/.has-examples ## open the notebooks in JupyterLab
	$(BIN)/python -m jupyterlab notebooks/quickstart.ipynb $(LAB_ARGS)

# Each compilation takes memory and frees it. It is quicker if glibc keeps that, and does not ask the system anew.
test: export MALLOC_TRIM_THRESHOLD_ = 4000000000
test: export MALLOC_MMAP_THRESHOLD_ = 33554432
test: export MALLOC_TOP_PAD_ = 67108864
test: $(VENV)/.has-test ## run the tests; those in a browser need Chromium
	$(BIN)/python -m pytest -n 2 --dist loadgroup $(PYTEST_ARGS)

# `make test` turns most of XLA's optimisations off, to compile faster. These tests compile what the recipes make.
OPTIMISED := tests/conformance/test_adapters.py tests/conformance/test_stored_kernels.py tests/conformance/test_rolled.py \
	tests/groups/test_flash_attention.py tests/groups/test_chunk_loss.py tests/analyse/test_compare.py

test-optimised: $(VENV)/.has-test ## run a sample of the tests with XLA's optimisations on
	YAX_OPTIMISED=1 $(BIN)/python -m pytest -n 2 $(OPTIMISED) $(PYTEST_ARGS)

random-edits: $(VENV)/.has-test ## check random edits and uses of weights against models written by hand; SEEDS=0:2000 JOBS=2
	PYTHONPATH=tests $(BIN)/python -m support.random_edits $(SEEDS) --jobs $(JOBS) --log $(RANDOM_LOG)

weight-uses: $(VENV)/.has-test ## check every recipe on weights with every use of a weight; ONLY=lora JOBS=2
	YAX_WEIGHT_USES=all $(BIN)/python -m pytest -n $(JOBS) tests/conformance/test_weight_uses.py $(if $(ONLY),-k '$(ONLY)') $(PYTEST_ARGS)

interop: $(if $(ONLY),,interop-maxtext interop-tunix interop-peft interop-readme) ## check against other people's models and PEFT; needs Python 3.12
	@$(MAKE) --no-print-directory VENV=$(INTEROP_VENV) PYTHON=$(INTEROP_PYTHON) $(INTEROP_VENV)/.has-interop
	$(INTEROP_VENV)/bin/python -m interop $(if $(ONLY),-k '$(ONLY)') $(PYTEST_ARGS)

interop-maxtext: $(MAXTEXT_VENV)/.has-maxtext-models ## check only MaxText
	$(MAXTEXT_VENV)/bin/python -m pytest interop/test_maxtext.py $(if $(ONLY),-k '$(ONLY)') $(PYTEST_ARGS)

interop-tunix: $(TUNIX_VENV)/.has-tunix-models ## check only tunix, Haiku and Keras
	$(TUNIX_VENV)/bin/python -m pytest interop/test_tunix.py interop/test_no_modules.py $(if $(ONLY),-k '$(ONLY)') $(PYTEST_ARGS)

interop-peft: $(PEFT_VENV)/.has-peft ## check only PEFT's format, with PyTorch; downloads distilgpt2, a small BERT and SmolLM2
	HF_HUB_OFFLINE=$${HF_HUB_OFFLINE:-0} $(PEFT_VENV)/bin/python -m pytest interop/test_peft.py $(if $(ONLY),-k '$(ONLY)') $(PYTEST_ARGS)

interop-readme: $(VENV)/.has-test ## check only the figures of the README's first table; downloads distilgpt2
	HF_HUB_OFFLINE=$${HF_HUB_OFFLINE:-0} $(BIN)/python -m pytest interop/test_readme_figures.py $(PYTEST_ARGS)

lint: $(VENV)/.has-lint js/node_modules ## run ruff, mypy and tsc; needs Node
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd js && npm run --silent check

notebooks: $(NOTEBOOKS:%=build/%.ipynb) ## run every notebook but circuits into build/; downloads distilgpt2 and SmolLM2

build/%.ipynb: notebooks/%.ipynb $(PACKAGE) $(VENV)/.has-examples
	$(call execute,$*)

notebook-%: $(VENV)/.has-examples
	$(call execute,$*)

docs: notebooks $(VENV)/.has-docs ## build the site into build/site; with NOTEBOOKS= it runs no notebook first
	NO_MKDOCS_2_WARNING=1 $(BIN)/python -m mkdocs build --strict
	@echo "To read it: $(BIN)/python -m http.server --bind 127.0.0.1 --directory build/site"

bundle: js/node_modules ## rebuild the widget from js/; needs Node
	cd js && npm run --silent build

benchmarks: $(VENV)/.has-benchmarks ## measure speed and memory
	$(BIN)/python -m benchmarks $(BENCHMARK_ARGS)

benchmark-lens: $(VENV)/.has-examples $(LENS_VENV)/.has-lens ## sweep GPT-2's heads beside TransformerLens
	YAX_LENS_PYTHON=$(LENS_VENV)/bin/python $(BIN)/python -m benchmarks circuits

gpu: $(GPU_VENV)/.has-cuda ## check XLA's plan for an H100; with a card, also test and time on it
	JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 $(GPU_VENV)/bin/python -m benchmarks.gpu

clean: ## remove build/ and the caches; keeps the virtual environment
	rm -rf build dist js/node_modules .hypothesis .mypy_cache .pytest_cache .ruff_cache

# The stamp says that the package is installed with that extra.
$(VENV)/.has-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[$*]'
	@touch $@

$(VENV)/.has-interop: pyproject.toml interop/excludes.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[interop]' --excludes interop/excludes.txt
	@touch $@

$(MAXTEXT_VENV)/.has-maxtext-models: pyproject.toml interop/maxtext-requirements.txt | $(BIN)/uv
	$(call install_beside,$(MAXTEXT_VENV),interop/maxtext-requirements.txt)

$(TUNIX_VENV)/.has-tunix-models: pyproject.toml interop/tunix-requirements.txt | $(BIN)/uv
	$(call install_beside,$(TUNIX_VENV),interop/tunix-requirements.txt)

$(GPU_VENV)/.has-cuda: pyproject.toml benchmarks/gpu-requirements.txt | $(BIN)/uv
	$(call install_beside,$(GPU_VENV),benchmarks/gpu-requirements.txt)

# With pip, whose settings may name a CPU build of PyTorch.
$(PEFT_VENV)/.has-peft: pyproject.toml interop/peft-requirements.txt
	test -x $(PEFT_VENV)/bin/pip || $(PYTHON) -m venv $(PEFT_VENV)
	$(PEFT_VENV)/bin/python -m pip install --quiet --editable . --requirement interop/peft-requirements.txt
	@touch $@

$(LENS_VENV)/.has-lens: benchmarks/lens-requirements.txt
	test -x $(LENS_VENV)/bin/pip || $(PYTHON) -m venv $(LENS_VENV)
	$(LENS_VENV)/bin/python -m pip install --quiet --requirement $<
	@touch $@

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("yax_nb needs Python 3.11 or newer. Name one: make $(MAKECMDGOALS) PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

js/node_modules: js/package.json
	cd js && npm install --no-package-lock --no-audit --no-fund
	@touch $@
