# Each target builds the environment that it needs inside this directory, from a lock file in
# requirements/. uv is installed first, and selects or downloads the interpreter.
UV := .venv-uv/bin/uv
UV_VERSION := 0.14.1
BIN := .venv/bin
# Modules are compiled at their first import. Without that cache each process takes 8 s more.
unexport PYTHONDONTWRITEBYTECODE
PYTEST = TF_NUM_INTRAOP_THREADS=1 TF_NUM_INTEROP_THREADS=1 OMP_NUM_THREADS=1 \
	$(1)/bin/python -m pytest -q -n 2 --dist worksteal
LOCK = $(UV) pip compile --quiet --upgrade --no-header --no-annotate

# The lowest versions that setup.py allows. Those of TensorFlow and Keras are Colab's.
LOWEST = $(subst >=,==,$(shell grep '^COMMAND' setup.py | grep -oE '[a-z-]+>=[0-9.]+'))

.PHONY: demo wheel lock notebooks lint test test-model test-layers test-rest
.PHONY: test-xla test-jax test-torch test-colab test-install test-slow test-lowest test-all

demo: .venv/.installed
	$(BIN)/selectaugment demo

wheel: $(UV)
	$(UV) build --quiet --wheel

# Moves the lock files to the latest releases that setup.py allows.
lock: $(UV)
	$(LOCK) setup.py --universal --python-version 3.14 --extra dev -o requirements/latest.txt
	$(LOCK) setup.py requirements/colab.in --python-platform linux --python-version 3.13 \
		--extra kerascv --extra kerashub --extra test -o requirements/colab.txt
	$(LOCK) requirements/torch.in --universal --python-version 3.14 -c requirements/latest.txt \
		-o requirements/torch.txt

notebooks: .venv/.installed
	$(BIN)/python notebooks/first_cell.py

# In three parts, because a process never frees what XLA has compiled for it.
test: test-model test-layers test-rest

MODEL_TESTS := $(addprefix tests/,model storage trainers training tasks)
LAYER_TESTS := tests/augment tests/selectors

test-model: .venv/.installed
	$(call PYTEST,.venv) $(MODEL_TESTS)

test-layers: .venv/.installed
	$(call PYTEST,.venv) $(LAYER_TESTS)

test-rest: .venv/.installed
	$(call PYTEST,.venv) $(addprefix --ignore=,$(MODEL_TESTS) $(LAYER_TESTS))

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-xla: .venv/.installed
	KSA_JIT=1 $(call PYTEST,.venv) -m 'core and not slow' \
		$(MODEL_TESTS) tests/selectors

test-jax: .venv/.installed
	KERAS_BACKEND=jax $(call PYTEST,.venv) -m 'core and not slow'

test-torch: .venv-torch/.installed
	KERAS_BACKEND=torch $(call PYTEST,.venv-torch) -m 'core and not slow' $(MODEL_TESTS) $(LAYER_TESTS)

test-colab: .venv-colab/.installed
	$(call PYTEST,.venv-colab) -m '(core or kerascv) and not slow'

# Installs with nothing pinned, outside the checkout, and runs the demo there.
test-install: .venv/.installed
	UV=$(CURDIR)/$(UV) $(call PYTEST,.venv) -m install tests/test_install.py

# KerasHub needs an older Keras, so it runs on Colab's versions.
test-slow: .venv/.installed .venv-colab/.installed
	$(call PYTEST,.venv) -m slow
	$(call PYTEST,.venv-colab) -m 'slow and kerashub'

test-lowest: .venv-colab/.installed
	$(UV) pip install --quiet --python .venv-colab --no-deps --target .venv-lowest $(LOWEST)
	PYTHONPATH=$(CURDIR)/.venv-lowest $(call PYTEST,.venv-colab) \
		tests/analysis tests/data tests/search

test-all:
	bash .ci/run
	$(MAKE) --keep-going test-slow test-lowest

# From another directory, because pyenv's python3 fails here if it lacks .python-version's release.
$(UV):
	cd / && python3 -m venv "$(CURDIR)/.venv-uv"
	.venv-uv/bin/python -m pip install --quiet uv==$(UV_VERSION)

.venv/.installed: requirements/latest.txt setup.py .python-version | $(UV)
	$(UV) venv --quiet --clear .venv
	$(UV) pip install --quiet --python .venv -r $< -e .
	touch $@

# pyenv hides an installed release from uv unless PYENV_VERSION selects it.
.venv-colab/.installed: requirements/colab.txt setup.py | $(UV)
	PYENV_VERSION=3.13 $(UV) venv --quiet --clear --python 3.13 .venv-colab
	$(UV) pip install --quiet --python .venv-colab -r $< -e .
	touch $@

.venv-torch/.installed: requirements/torch.txt setup.py .python-version | $(UV)
	$(UV) venv --quiet --clear .venv-torch
	$(UV) pip install --quiet --python .venv-torch --no-deps -r $< -e .
	touch $@
