# Every target sets up what it needs. `make help` lists them.
PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin
PEERS := .venv-peers/bin
CONDA := $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: help demo test mutants fuzz test-peers test-hosts test-arm test-gpu bench headline bench-gpu count-gpu golden lab text sync notebooks guides lint gates check-export site readme
help:
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 14

demo: .venv/.with-core ## Tune a real model on examples/commands, export it as GGUF, and show its answers before and after
	$(BIN)/python examples/commands/demo.py

test: .venv/.with-dev ## Run tests/ and every notebook but the guides, with no torch and no Hub, and check line coverage
	$(BIN)/coverage erase
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/coverage run -m pytest -q -n $(WORKERS) --dist worksteal
	HF_HUB_OFFLINE=1 $(BIN)/nbdev-test --n-workers $(WORKERS) --skip-folder-re '^([_.0-9]|guides)'
	$(BIN)/coverage combine -q
	$(BIN)/python tools/gates.py coverage

mutants: .venv/.with-dev ## Plant a seeded sample of faults in a copy of the package, and count those that the tests catch
	$(BIN)/python tools/mutants.py $(ARGS)

fuzz: .venv/.with-dev ## Run the commands on thousands of damaged files, under a cap on memory and time
	$(BIN)/python tests/fuzzing.py $(ARGS)

test-peers: .venv-peers/.with-peers .tools/llama .tools/ollama ## Compare with PyTorch, transformers, PEFT, bitsandbytes, llama.cpp, Ollama and scikit-learn
	OMP_NUM_THREADS=1 $(PEERS)/pytest -q tests/peers -n 2 --dist loadfile

test-hosts: .venv/.with-dev ## Train across two hosts made of network namespaces. It needs Linux and root
	$(BIN)/python tools/two_hosts.py

test-arm: .venv/.with-dev ## Run the kernels' tests and a short training on an emulated Arm CPU. It needs Debian or Ubuntu, and qemu-user
	tools/arm.sh

test-gpu: .venv/.with-dev .venv/.with-cuda ## Run the CUDA tests on this machine's GPU, and then training tests with it as their device
	$(BIN)/python -c "import entrenar; entrenar.Tensor(0).to('cuda')"
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q --gpu tests/01_kernels_cuda tests/02_gradients/test_autograd.py
	HF_HUB_OFFLINE=1 $(BIN)/pytest -q --gpu --device cuda tests/09_models/test_every_family.py tests/19_run/test_tables.py

bench-gpu: .venv/.with-cuda .venv-peers/.with-peers ## Time a LoRA step on this machine's GPU beside PyTorch + PEFT, against settings.ini
	HF_HUB_OFFLINE=1 $(BIN)/python benchmarks/gpu.py $(PEERS)/python

count-gpu: .venv/.with-dev .venv-peers/.with-peers ## Count that step's launches, bytes and waits beside PyTorch's, with no GPU
	$(BIN)/python benchmarks/gpu_counts.py $(PEERS)/python

bench headline guides golden: export CUDA_VISIBLE_DEVICES =
BENCHMARKS = speed.py quant.py merge.py budgets.py distributed.py $(if $(BANKING77),'classify.py $(BANKING77)') $(if $(GOEMOTIONS),'emotions.py $(GOEMOTIONS)') $(if $(and $(GSM8K),$(BANKING77)),'distill.py $(GSM8K) $(BANKING77)')
bench: .venv-peers/.with-peers .tools/llama .tools/llama-native ## Time us beside the peers, and fail at the end if a target in settings.ini was missed
	@for each in $(BENCHMARKS); do GSM8K='$(abspath $(GSM8K))' BANKING77='$(abspath $(BANKING77))' $(PEERS)/python benchmarks/$$each || missed="$$missed $$each"; done; \
	test -z "$$missed" || { echo "Missed a target, or failed:$$missed"; exit 1; }

headline: .venv-peers/.with-peers ## The first part of the benchmark alone: `auto` and `int8` against their floors, in about five minutes
	$(PEERS)/python benchmarks/speed.py headline

golden: .venv/.with-dev ## Record the tests' reference run as the golden one, after a change that is meant
	RECORD_GOLDEN=1 $(BIN)/pytest -q tests/15_efficiency/test_budgets.py -k reference_run

lab: .venv/.with-dev .venv/.with-lab ## Open the notebooks in Jupyter
	$(BIN)/jupyter lab nbs

text: .venv/.with-dev ## Copy the notebooks to .text/, to edit them as plain files
	@$(BIN)/python tools/text_copies.py out

sync: .venv/.with-dev ## Apply edits from .text/, format them, and export the package
	@edited=$$($(BIN)/python tools/text_copies.py back) && if [ -n "$$edited" ]; then \
		$(BIN)/ruff check -q --select I --fix $$edited; $(BIN)/ruff format -q $$edited; fi
	@$(BIN)/nbdev-export
	@$(BIN)/python tools/text_copies.py out

notebooks: sync ## Rerun the notebooks, or those in NB=path, and store their outputs
	HF_HUB_OFFLINE=1 $(BIN)/nbdev-test $(NB) --save --skip-folder-re '^([_.]|guides)'
	$(BIN)/nbdev-clean
	@$(BIN)/python tools/text_copies.py out

guides: sync .tools/ollama .tools/llama ## The same for the guides, one at a time: they download models and train
	PATH="$$PATH:$(CURDIR)/.tools/ollama/bin" TERM=dumb $(BIN)/nbdev-test $(or $(NB),nbs/guides) --save --n-workers 0 --cell-timeout 1800
	$(BIN)/nbdev-clean
	@$(BIN)/python tools/text_copies.py out

lint: gates ## The gates, then style and types
	$(BIN)/ruff check
	$(BIN)/ruff format --check --exclude entrenar
	$(BIN)/mypy

gates: .venv/.with-dev ## Hold complexity, maintainability and the import layers to settings.ini
	$(BIN)/python tools/gates.py

check-export: .venv/.with-dev ## Fail if a fresh export differs from the package that git holds
	$(BIN)/nbdev-export
	git diff --exit-code -- entrenar && test -z "$$(git ls-files --others --exclude-standard entrenar)"

# With several workers, nbdev names each page to Quarto, which then compiles the theme anew for each.
site: .venv/.with-dev .tools/site ## Build the site in _docs/, and check its links
	$(CONDA) run -p $(CURDIR)/.tools/site $(BIN)/nbdev-docs --n-workers 1
	@! grep -rlE '<(script|link|img)[^>]* (src|href)="(https?:)?//' _docs --include='*.html' || { echo "Those pages load from another host."; exit 1; }
	.tools/site/bin/lychee --offline --include-fragments --no-progress --root-dir $(CURDIR)/_docs '_docs/**/*.html' '*.md'

readme: .venv/.with-dev .tools/site ## Write README.md from nbs/index.ipynb, with the latest figures and address
	$(BIN)/nbdev-test nbs/index.ipynb --save && $(BIN)/nbdev-clean --fname nbs/index.ipynb
	$(BIN)/python -c 'from nbdev.quarto import refresh_quarto_yml; refresh_quarto_yml()'
	$(CONDA) run -p $(CURDIR)/.tools/site $(BIN)/nbdev-readme
	sed -E 's#\]\((\./)?([a-z0-9_/]+\.ipynb)#](nbs/\2#g' README.md > README.tmp && mv README.tmp README.md

.venv/bin/python .venv-peers/bin/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "entrenar needs Python 3.11 or later: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(@:/bin/python=)

# Each stamp is a copy of what was installed from, since an export touches pyproject.toml without changing it.
.venv/.with-%: pyproject.toml | .venv/bin/python
	@cmp -s $< $@ || { set -x; $(BIN)/python -m pip install -q -e '.$(if $(filter core,$*),,[$*])'; }
	@cp $< $@

.venv-peers/.with-%: pyproject.toml | .venv-peers/bin/python
	@cmp -s $< $@ || { set -x; $(PEERS)/python -m pip install -q -e '.[$*]'; }
	@cp $< $@

.tools/python: PACKAGES = python=3.12
.tools/site: PACKAGES = quarto lychee
.tools/llama: PACKAGES = 'llama.cpp=*=cpu*'
.tools/ollama: PACKAGES = 'ollama=*=cpu*'
.tools/llama-native: | .venv-peers/bin/python
	tools/llama_native.sh $(PEERS)/python $@
.tools/%:
	@test -n "$(CONDA)" || { echo "$* comes from conda-forge. Install micromamba, mamba or conda first."; exit 1; }
	$(CONDA) create -y -q -p $(CURDIR)/$@ -c conda-forge $(PACKAGES)
