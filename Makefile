PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.samebits-ready

.PHONY: setup run test lint pins docs sanitize nightly

setup: $(READY)

# fouroversix builds from source against the installed torch, so it comes second.
$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	SKIP_CUDA_BUILD=1 FORCE_BUILD=1 $(BIN)/python -m pip install --quiet --no-build-isolation --no-deps fouroversix==1.0.5
	$(BIN)/python -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

run: $(READY)
	$(BIN)/samebits $(ARGS)

# loadgroup hands out one test at a time, which keeps the slow ones from piling up on one worker.
test: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses=auto --maxprocesses=8 --dist=loadgroup $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright --pythonpath $(BIN)/python

# The pins must resolve against the published wheels, whatever build of torch this machine's pip would choose.
PLATFORMS := x86_64-manylinux_2_28 aarch64-manylinux_2_28 aarch64-apple-darwin
pins: $(READY)
	for platform in $(PLATFORMS); do for python in 3.11 3.12 3.14; do \
		echo "Resolving for $$platform, Python $$python"; \
		MACOSX_DEPLOYMENT_TARGET=14.0 $(BIN)/uv pip compile --quiet --no-config --only-binary :all: \
			--python-platform $$platform --python-version $$python requirements-dev.txt > /dev/null || exit; \
	done; done

docs: $(READY)
	$(BIN)/python docs/generate.py

# On a GPU runner, with its own Python. Without torch's cache every tensor is an allocation, whose bounds are checked.
# API errors are left out, since cuda-bindings causes them by asking for entry points that the driver may lack.
TOOLS ?= memcheck racecheck synccheck
OWN_KERNELS := quantize_(rows|columns|minifloat|codebook)|amax|draw_normal|unpack_nibbles|count_differences|screen_
sanitize:
	for tool in $(TOOLS); do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 --report-api-errors no \
			--kernel-name 'regex=$(OWN_KERNELS)' \
			$(PYTHON) -m pytest -q tests/test_own_kernels.py tests/test_gpu.py \
			-k "(cuda or triton or fused or screen) and not compile" $(ARGS) || exit; \
	done

# The nightly run uses the samebits on the PATH: a GPU runner brings its own torch and libraries.
SAMEBITS ?= samebits
SEED ?= $(shell date -u +%Y%m%d)
SHARDS ?= 12
NIGHTLY ?= samebits-out/nightly
REQUIRED ?= inhouse_cuda,inhouse_triton,transformer_engine,transformer_engine_ref,flashinfer,flashinfer_host,bitsandbytes,bitsandbytes_cpu,fouroversix_torch,fouroversix_triton,torchao,torchao_triton

SHARD_FILES := $(foreach shard,$(shell seq $(SHARDS)),$(NIGHTLY)/shard-$(shard).json)
PARTS := $(SHARD_FILES) $(NIGHTLY)/workloads.json $(NIGHTLY)/codebooks.json
PART = OMP_NUM_THREADS=1 $(SAMEBITS) --seed $(SEED) --out $(NIGHTLY)/reproducers --json $@ $(ARGS)

# A part that finds something does not stop the others. The merge gives the verdict, and fails on a missing part.
nightly:
	@echo "Seed $(SEED). To repeat this run: make nightly SEED=$(SEED)"
	rm -f $(PARTS)
	mkdir -p $(NIGHTLY)
	$(MAKE) --no-print-directory --silent --jobs --ignore-errors SEED=$(SEED) $(PARTS)
	$(SAMEBITS) merge $(PARTS) --json $(NIGHTLY)/report.json --html $(NIGHTLY)/report.html \
		--junit $(NIGHTLY)/junit.xml --markdown $(NIGHTLY)/summary.md

$(NIGHTLY)/shard-%.json:
	$(PART) --recipe all --check --require-backends $(REQUIRED) --shard $*/$(SHARDS) > $(@:.json=.txt)

$(NIGHTLY)/workloads.json:
	$(PART) --suite mxfp8-layouts,experts,classic --recipe mxfp8 --recipe fp8-experts --recipe nvfp4:block=1x16 > $(@:.json=.txt)

$(NIGHTLY)/codebooks.json:
	$(PART) --suite blockwise-8bit,fp8-maps --backend inhouse_triton,inhouse_cuda,bitsandbytes > $(@:.json=.txt)
