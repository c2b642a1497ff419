# Each target sets up what it needs in .venv, and again only when the requirements change.
#   make run ARGS="--model glm-5"    make test ARGS="tests/plugin -x"    make lint    make docs
PYTHON ?= python3
ARGS ?=

VENV := .venv
# The tests' engines lack their GPU dependencies and cannot start, so `make run` must not find them.
# They go into a second environment, which sees the packages of the first.
TEST_VENV := $(VENV)/tests
NEW_TRITON := $(VENV)/triton-3.9.0
# A few tests for each kernel and each of its forms.
NEW_TRITON_TESTS := sm90 or topk or gated or paths_agree or many_programs or half_precision \
	or no_selector or slot_beyond or split_or_not or through_the_block_table
CONSTRAINTS := requirements/constraints.txt
INSTALL := -m pip install --quiet --no-compile --constraint $(CONSTRAINTS)
PYTEST := -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

# Packages are installed without bytecode. Unless it is kept, each of the tests' processes compiles them again.
unexport PYTHONDONTWRITEBYTECODE
# By default glibc returns each large tensor to the system, and the next one faults its pages in again.
export MALLOC_MMAP_THRESHOLD_ := 1073741824
export MALLOC_TRIM_THRESHOLD_ := 1073741824

.PHONY: run test test-slow test-new-triton releases check-releases lint docs record

run: $(VENV)/.runtime
	$(VENV)/bin/indexfuse verify $(ARGS)

test: $(TEST_VENV)/.engines
	$(TEST_VENV)/bin/python $(PYTEST) -m "not slow" $(ARGS)

# Above all, this compiles every kernel for six GPUs.
test-slow: $(TEST_VENV)/.engines
	$(TEST_VENV)/bin/python $(PYTEST) -m slow $(ARGS)

# Engines pin a newer Triton than development does, and its interpreter is stricter.
test-new-triton: $(VENV)/.dev $(NEW_TRITON)
	PYTHONPATH=$(abspath $(NEW_TRITON)) $(VENV)/bin/python $(PYTEST) -k "$(NEW_TRITON_TESTS)" tests/kernels tests/indexer

$(NEW_TRITON): | $(VENV)/.dev
	$(VENV)/bin/python -m pip install --quiet --no-deps --no-compile --target $@ $(subst -,==,$(notdir $@))

# Downloads the wheel of each supported release, and checks every patch against it.
releases: $(TEST_VENV)/.engines
	$(TEST_VENV)/bin/python -m scripts.releases $(ARGS)

check-releases: $(TEST_VENV)/.engines
	$(TEST_VENV)/bin/python -m scripts.releases --check

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

docs: $(VENV)/.dev
	$(VENV)/bin/python -m scripts.render

record: $(VENV)/.dev
	$(VENV)/bin/python -m scripts.record $(ARGS)
	$(VENV)/bin/python -m scripts.render

$(VENV)/.runtime: pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python $(INSTALL) --editable .
	@touch $@

$(VENV)/.dev: $(VENV)/.runtime
	$(VENV)/bin/python $(INSTALL) --editable '.[dev]'
	@touch $@

$(TEST_VENV)/.engines: $(VENV)/.dev requirements/engines.txt requirements/engine-imports.txt
	$(PYTHON) -m venv --without-pip $(TEST_VENV)
	echo "import site; site.addsitedir('$$($(VENV)/bin/python $(SITE_PACKAGES))')" \
		> "$$($(TEST_VENV)/bin/python $(SITE_PACKAGES))/parent.pth"
	$(TEST_VENV)/bin/python $(INSTALL) --no-warn-conflicts --requirement requirements/engine-imports.txt
	$(TEST_VENV)/bin/python $(INSTALL) --no-deps --requirement requirements/engines.txt
	@touch $@
