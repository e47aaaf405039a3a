# Each target sets up what it needs in .venv. `make test CUDA=cuda12` chooses the CuPy build.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# CUDA 13 needs both a driver for it and compute capability 7.5. Without a driver this is empty.
CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && { \
	nvidia-smi | grep -Eq 'CUDA[A-Z ]* Version *: (1[3-9]|[2-9][0-9])' && \
	! nvidia-smi --query-gpu=compute_cap --format=csv,noheader | grep -Eq '^([0-6]\.|7\.[0-4])' && \
	echo cuda13 || echo cuda12; })
CUDA := $(CUDA)

DEMO_EXTRAS := demo $(CUDA)
TEST_EXTRAS := test $(CUDA)
installed = $(addprefix $(VENV)/.has-,$(1))

.PHONY: demo test test-all docs notebooks lint format benchmark sanitize

demo: $(call installed,$(DEMO_EXTRAS))
	$(BIN)/python examples/tour.py

PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal

test: $(call installed,$(TEST_EXTRAS))
	$(PYTEST) --quick $(PYTEST_OPTIONS)

# An environment for each NVRTC: the first of CUDA 12, PyTorch's, the last of 12, and the newest.
COMPILERS := $(foreach version,12.0 12.8 12.9 13,$(VENV)/nvrtc/$(version)/.ready)

test-all: $(call installed,$(TEST_EXTRAS)) $(COMPILERS)
	$(PYTEST) --compilers=$(VENV)/nvrtc $(PYTEST_OPTIONS)

docs: $(call installed,docs)
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/manual

# Without a name for the cells, a stored warning would show a temporary file's.
notebooks: $(call installed,notebook $(CUDA))
	IPYKERNEL_CELL_NAME=cell $(BIN)/jupyter-execute --inplace notebooks/*.ipynb

CUDA_SOURCES := $(wildcard kernels/*/*.cu kernels/*/*.cuh tests/emulator/*.h tests/emulator/*.cpp)

lint: $(call installed,lint)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CUDA_SOURCES)

format: $(call installed,lint)
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CUDA_SOURCES)

benchmark: $(call installed,$(or $(CUDA),cuda12))
	$(BIN)/python -m pip install --quiet numpyro torch 'jax[$(or $(CUDA),cuda12)]'
	$(BIN)/python -m benchmarks

# One process, since the sanitizer stalls while pytest-xdist starts its workers. Racecheck is kept to
# our own kernels: it takes minutes over each call of cuSOLVER and cuBLAS.
OUR_KERNELS = $(shell cat kernels/*/*.cu | tr '\n' ' ' | \
	grep -oP '__global__ void\s+(__launch_bounds__(\((?:[^()]|(?2))*\))\s*)?\K\w+')
SANITIZED = --error-exitcode 1 $(BIN)/python -m pytest -q --sanitizer $(PYTEST_OPTIONS)

sanitize: $(call installed,$(TEST_EXTRAS))
	compute-sanitizer --tool memcheck $(SANITIZED)
	compute-sanitizer --tool racecheck $(addprefix --kernel-name kns=,$(OUR_KERNELS)) $(SANITIZED) --one-thread

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: setup.cfg | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@

$(VENV)/nvrtc/%/.ready: | $(BIN)/python
	$(PYTHON) -m venv --without-pip $(@D)
	$(BIN)/python -m pip --python $(@D) install --quiet --disable-pip-version-check --no-compile \
		$(if $(filter 12.%,$*),cupy-cuda12x 'nvidia-cuda-nvrtc-cu12==$*.*',cupy-cuda$*x 'nvidia-cuda-nvrtc==$*.*')
	@touch $@

.NOTPARALLEL:
