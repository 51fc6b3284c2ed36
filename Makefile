# Each target builds the environment that it needs inside this directory, from a lock file in
# requirements/. uv is installed first, and selects or downloads the interpreter.
UV := .venv-uv/bin/uv
UV_VERSION := 0.14.1
BIN := .venv/bin
# Modules are compiled at their first import. Without that cache each process takes 8 s more.
unexport PYTHONDONTWRITEBYTECODE
PYTEST = TF_NUM_INTRAOP_THREADS=1 TF_NUM_INTEROP_THREADS=1 OMP_NUM_THREADS=1 \
	UV="$(CURDIR)/$(UV)" $(1)/bin/python -m pytest -q -n 2 --dist worksteal
LOCK = $(UV) pip compile --quiet --upgrade --no-header --no-annotate

# The lowest versions that setup.py allows. Those of TensorFlow and Keras are Colab's.
LOWEST = $(subst >=,==,$(shell grep '^COMMAND' setup.py | grep -oE '[a-z-]+>=[0-9.]+'))

SMOKE_TARGETS := test-xla test-jax test-torch test-colab
SLOW_TARGETS := test-slow-model test-slow-command test-slow-docs test-slow-colab
# What `make test-all` adds to .ci/run. Each can be started separately.
FURTHER_TARGETS := $(SLOW_TARGETS) test-core test-optimized test-install test-lowest

.PHONY: demo wheel lock notebooks lint test test-smoke test-slow test-all
.PHONY: $(SMOKE_TARGETS) $(FURTHER_TARGETS)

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

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test: .venv/.installed
	$(call PYTEST,.venv)

MODEL_TESTS := $(addprefix tests/,model selectors storage tasks trainers training)
# The tests that run in each further environment. `test-core` replaces the expression.
MARKERS := (smoke or kerascv) and not slow

test-smoke: $(SMOKE_TARGETS)

test-core:
	$(MAKE) test-smoke MARKERS='core and not (smoke or kerascv or slow)'

test-xla: .venv/.installed
	KSA_JIT=1 $(call PYTEST,.venv) -m '$(MARKERS)' $(MODEL_TESTS)

test-jax: .venv/.installed
	KERAS_BACKEND=jax $(call PYTEST,.venv) -m '$(MARKERS)'

test-torch: .venv-torch/.installed
	KERAS_BACKEND=torch $(call PYTEST,.venv-torch) -m '$(MARKERS)' $(MODEL_TESTS) tests/augment

test-colab: .venv-colab/.installed
	$(call PYTEST,.venv-colab) -m '$(MARKERS)'

# Without the settings of tests/speedups.py.
test-optimized: .venv/.installed
	KSA_OPTIMIZE=1 $(call PYTEST,.venv) -m 'smoke and not slow'

test-slow: $(SLOW_TARGETS)

test-slow-model: .venv/.installed
	$(call PYTEST,.venv) -m slow $(MODEL_TESTS)

test-slow-command: .venv/.installed
	$(call PYTEST,.venv) -m slow $(addprefix --ignore=,$(MODEL_TESTS) tests/test_docs.py tests/test_notebooks.py)

test-slow-docs: .venv/.installed
	$(call PYTEST,.venv) -m slow tests/test_docs.py

# The notebooks are written for Colab's versions, and KerasHub needs its older Keras.
test-slow-colab: .venv-colab/.installed
	$(call PYTEST,.venv-colab) -m slow -k 'kerashub or test_notebooks.py or test_colab.py'

# Installs with nothing pinned, outside the checkout, and runs the demo there.
test-install: .venv/.installed
	KSA_OPTIMIZE=1 $(call PYTEST,.venv) -m install tests/test_install.py

test-lowest: .venv-colab/.installed
	$(UV) pip install --quiet --python .venv-colab --no-deps --target .venv-lowest $(LOWEST)
	PYTHONPATH=$(CURDIR)/.venv-lowest $(call PYTEST,.venv-colab) \
		tests/analysis tests/data tests/search

test-all:
	bash .ci/run
	$(MAKE) --keep-going $(FURTHER_TARGETS)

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
