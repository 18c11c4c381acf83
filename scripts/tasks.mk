# The tasks. On Debian and Ubuntu each first installs what it lacks.
#
#   make run            serve MODEL with the flags in ARGS
#   make deb            a Debian package, in build/
#   make toolkit        fetch CUDA into the checkout, as `make run` does for a GPU with no toolkit
#   make test           everything that needs no GPU and no large download; ARGS go to pytest
#   make test-gpu       the tests that need a GPU
#   make test-real      the tests that download published weights
#   make test-ops       the tests that need Prometheus, Chromium or guidellm
#   make test-packages  set-up, packages and arm64 in a clean Debian root; needs root
#   make test-soak      the short soak under ASan and UBSan, and under TSan
#   make fuzz           a short run of each fuzz target, or of those in ARGS; FUZZ_SECONDS=600 searches for that long
#   make lint           format checks and static analysis
#   make format         rewrite the sources in the project's format
#   make oracle         the Python environment with PyTorch, which also regenerates the oracle's outputs
#
# PYTHON=... names an interpreter that already has the requirements, instead of the environments made here.

TASKS := run deb toolkit test test-gpu test-real test-ops test-packages test-soak fuzz lint format oracle
.PHONY: $(TASKS) test-programs gpu-test-programs gpu-test-setup soak-programs

# A task installs and then builds, so tasks run in turn and each builds in a parallel make of its own.
ifneq ($(filter $(TASKS),$(MAKECMDGOALS)),)
.NOTPARALLEL:
endif
PARALLEL = --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc))

ifeq ($(origin PYTHON),command line)
ORACLE_PYTHON := $(PYTHON)
OPS_PYTHON := $(PYTHON)
ENVIRONMENT :=
ORACLE_ENVIRONMENT :=
OPS_ENVIRONMENT :=
else
PYTHON := .venv/bin/python
ORACLE_PYTHON := .venv-oracle/bin/python
OPS_PYTHON := .venv-ops/bin/python
ENVIRONMENT := .venv/installed
ORACLE_ENVIRONMENT := .venv-oracle/installed
OPS_ENVIRONMENT := .venv-ops/installed
endif
export DELTAD_BINARY ?= $(abspath $(BUILD))/deltad

# Other versions lay out code differently and have other checks.
CLANG_FORMAT ?= clang-format-14
CLANG_TIDY ?= clang-tidy-14
C_FILES = $(shell find server engine kernels test -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')
TYPED_PYTHON = $(shell find scripts test -name '*.py' ! -name 'test_*.py' ! -name conftest.py)

# A task's groups of packages are installed at once, so that a user without root has one command to pass on.
run test-real test-soak soak-programs: NEEDS := build
deb: NEEDS := build deb
test gpu-test-setup: NEEDS := build test
test-ops: NEEDS := build ops
test-packages: NEEDS := build deb roots
fuzz: NEEDS := build fuzz
lint: NEEDS := build test lint
format: NEEDS := lint
INSTALL_NEEDS = scripts/install-packages.sh $(NEEDS)
# An NVCC that is given is the user's choice, even an empty one.
INSTALL_NEEDS_AND_TOOLKIT = $(if $(filter file,$(origin NVCC)),scripts/toolkit.sh prepare $(NEEDS),$(INSTALL_NEEDS) $(if $(NVCC),cuda))

.venv/installed: requirements.txt
.venv-oracle/installed: requirements-oracle.txt requirements.txt
.venv-ops/installed: requirements-ops.txt requirements.txt
.venv/installed .venv-oracle/installed .venv-ops/installed:
	@scripts/install-packages.sh python $(NEEDS)
	python3 -m venv $(@D)
	scripts/pip-install.sh $(@D) --requirement $<
	@touch $@

oracle: $(ORACLE_ENVIRONMENT)

ON_THE_CPU = $(findstring --device cpu,$(strip $(subst =, ,$(ARGS))))

run:
	@$(if $(ON_THE_CPU),$(INSTALL_NEEDS),$(INSTALL_NEEDS_AND_TOOLKIT))
	@$(MAKE) $(PARALLEL) $(if $(ON_THE_CPU),$(BUILD)/deltad,all)
	@scripts/run.sh $(BUILD)/deltad '$(MODEL)' $(ARGS)

deb:
	@$(INSTALL_NEEDS_AND_TOOLKIT)
	@$(MAKE) $(PARALLEL) all
	packaging/deb.sh $(BUILD)

toolkit:
	@scripts/toolkit.sh fetch

test-programs: $(BUILD)/deltad $(UNIT_TESTS) $(KERNEL_TESTS) $(TEST_DRIVERS)
gpu-test-programs: $(BUILD)/deltad cuda $(GPU_TESTS) $(TEST_DRIVERS)

test: $(ENVIRONMENT)
	@$(INSTALL_NEEDS)
	@$(MAKE) $(PARALLEL) test-programs
	scripts/run-criterion.sh $(UNIT_TESTS) $(KERNEL_TESTS)
	$(PYTHON) -m pytest -m 'not gpu and not real and not ops and not soak and not packages' $(ARGS)

gpu-test-setup:
	@nvidia-smi --list-gpus 2>/dev/null | grep '^GPU' || { echo 'make test-gpu: no NVIDIA GPU was found' >&2; exit 1; }
	@$(INSTALL_NEEDS_AND_TOOLKIT)
	@$(MAKE) $(PARALLEL) gpu-test-programs $(ORACLE_ENVIRONMENT)

# The set-up is a prerequisite so that it comes before those that a tests.mk adds.
test-gpu: gpu-test-setup
	scripts/run-criterion.sh --gpu $(GPU_TESTS)
	$(ORACLE_PYTHON) -m pytest -m gpu --device cuda $(ARGS)

test-real: $(ORACLE_ENVIRONMENT)
	@$(INSTALL_NEEDS)
	@$(MAKE) $(PARALLEL) $(BUILD)/deltad
	$(ORACLE_PYTHON) -m pytest -m real $(ARGS)

test-ops: $(OPS_ENVIRONMENT)
	@$(INSTALL_NEEDS)
	@$(MAKE) $(PARALLEL) $(BUILD)/deltad $(BUILD)/test/api/scripted
	$(OPS_PYTHON) -m pytest -m ops test/ops $(ARGS)

test-packages: $(ENVIRONMENT)
	@$(INSTALL_NEEDS)
	@$(MAKE) $(PARALLEL) $(BUILD)/deltad
	$(PYTHON) -m pytest -m packages test/packaging $(ARGS)

# Instrumented kernels would be too slow to put the server under any load. TSan does not understand OpenMP's threads.
$(BUILD)/kernels/cpu/%.o: override CFLAGS += $(CPU_KERNEL_CFLAGS)
define build_under
	@$(MAKE) $(PARALLEL) BUILD=$(BUILD)/$(1) CFLAGS='-O1 -g1 -fsanitize=$(2)' CPU_KERNEL_CFLAGS='-O2 -fno-sanitize=all' \
		$(BUILD)/$(1)/deltad $(BUILD)/$(1)/faulty
endef

soak-programs:
	@$(INSTALL_NEEDS)
	$(call build_under,sanitised,address -fsanitize=undefined)
	$(call build_under,threads,thread)

test-soak: $(ENVIRONMENT) soak-programs
	for build in sanitised threads; do \
		DELTAD_BINARY=$(BUILD)/$$build/deltad OMP_NUM_THREADS=1 UBSAN_OPTIONS=halt_on_error=1 \
			$(PYTHON) -m pytest test/ops/test_soak.py $(ARGS) || exit; \
	done

FUZZ_CC ?= clang-14
# Warnings are left to the other builds.
FUZZ_CFLAGS := -O1 -g1 -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all \
               -w -DFUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
FUZZ_SECONDS ?= 0

fuzz:
	@$(INSTALL_NEEDS)
	@$(MAKE) $(PARALLEL) BUILD=$(BUILD)/fuzz CC=$(FUZZ_CC) CFLAGS='$(FUZZ_CFLAGS)' fuzzers
	scripts/run-fuzzers.sh $(BUILD)/fuzz $(FUZZ_SECONDS) $(ARGS)

lint: $(ENVIRONMENT)
	@$(INSTALL_NEEDS)
	@$(CLANG_FORMAT) --dry-run --Werror $(C_FILES)
	shellcheck scripts/*.sh packaging/*.sh packaging/debian/p* .ci/run
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy $(TYPED_PYTHON)
	@$(MAKE) $(PARALLEL) --keep-going --output-sync $(patsubst %.c,%.tidy,$(filter %.c,$(C_FILES)))

# Never a file, so it always runs.
%.tidy: %.c
	@$(CLANG_TIDY) --quiet $< -- $(CPPFLAGS) $(CFLAGS) -fno-caret-diagnostics

format: $(ENVIRONMENT)
	@$(INSTALL_NEEDS)
	@$(CLANG_FORMAT) -i $(C_FILES)
	$(PYTHON) -m ruff check --select I --fix
	$(PYTHON) -m ruff format
