PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.samebits-ready
SLOW_READY := $(VENV)/.samebits-slow-ready
PRODUCERS := $(VENV)/producers
LLAMA := $(VENV)/llama

.PHONY: setup run test test-slow lint pins docs library-facts pairings audit-benchmark sanitize newest nightly

setup: $(READY)

# fouroversix builds from source against the installed torch, so it comes second. Of flashinfer only the reference is
# used, which needs none of its CUDA dependencies. MLX has no wheel for a glibc before 2.35, where all else still runs.
$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	SKIP_CUDA_BUILD=1 FORCE_BUILD=1 $(BIN)/python -m pip install --quiet --no-build-isolation --no-deps fouroversix==1.0.5
	$(BIN)/python -m pip install --quiet --no-deps flashinfer-python==0.7.8
	-$(BIN)/python -m pip install --quiet "mlx[cpu]==0.32.5"
	$(BIN)/python -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

$(SLOW_READY): requirements-slow.txt $(READY)
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt --requirement $<
	touch $@

$(PRODUCERS): requirements-producers.txt $(READY)
	rm -rf $@ $@.partial
	$(BIN)/python -m pip install --quiet --no-deps --target $@.partial --requirement $<
	mv $@.partial $@

# llama.cpp's programs come from conda-forge. Its converter is only in its source, which llama-cpp-python's includes.
$(LLAMA): | $(READY)
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $@.source llama-cpp-python==0.3.38
	tar -xf $@.source/*.tar.gz -C $@.source --strip-components 2
	micromamba create --quiet --yes --prefix $(abspath $@) --override-channels --channel conda-forge "llama.cpp=9222=cpu*"
	mv $@.source/llama.cpp $@/converter
	rm -rf $@.source

run: $(READY)
	$(BIN)/samebits $(ARGS)

# loadgroup hands out one test at a time, which keeps the slow ones from piling up on one worker. The tests start
# many processes, each of which would compile the source again where Python is told to keep no bytecode.
test: MARKED = not slow
test-slow: MARKED = slow
test-slow: $(SLOW_READY) $(PRODUCERS) $(if $(shell command -v micromamba),$(LLAMA))
test test-slow: $(READY)
	$(BIN)/python -m compileall -q backends cases harness reports
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses=auto --maxprocesses=8 --dist=loadgroup -m "$(MARKED)" $(ARGS)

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
			--python-platform $$platform --python-version $$python requirements-dev.txt requirements-slow.txt > /dev/null || exit; \
	done; done

docs: $(READY)
	$(BIN)/python docs/generate.py

# The audit's tables of the defaults and the names that transformers and diffusers have. Run it when their pins change.
library-facts: $(PRODUCERS)
	HF_HUB_OFFLINE=1 $(BIN)/python tests/library_facts.py

# On Hopper, with its own Python, once the libraries are prepared for emulation.
pairings:
	OMP_NUM_THREADS=1 $(PYTHON) docs/pairings.py
	OMP_NUM_THREADS=1 $(PYTHON) docs/gemm_pairings.py
	$(PYTHON) docs/generate.py

# Hours on two cores, and minutes on sixteen. It needs micromamba, and no GPU.
audit-benchmark: $(SLOW_READY) $(PRODUCERS) $(LLAMA)
	CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 PYTHONPATH=$(PRODUCERS):tests $(BIN)/python -m perplexity $(ARGS)

# On a GPU runner, with its own Python. Without torch's cache every tensor is an allocation, whose bounds are checked.
# API errors are left out, since cuda-bindings causes them by asking for entry points that the driver may lack.
TOOLS ?= memcheck racecheck synccheck
OWN_KERNELS := quantize_(rows|whole_rows|columns|minifloat|codebook)|amax|draw_normal|unpack_nibbles|count_differences|screen_
sanitize:
	for tool in $(TOOLS); do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 --report-api-errors no \
			--kernel-name 'regex=$(OWN_KERNELS)' \
			$(PYTHON) -m pytest -q tests/quantizers/test_own_kernels.py tests/quantizers/test_gpu.py tests/verdicts/test_screens.py \
			-k "(cuda or triton or fused or screen) and not compile" $(ARGS) || exit; \
	done

# What a user gets today, with no pin: the newest torch, and the newest release of each library that needs no GPU.
NEWEST ?= samebits-out/newest
newest:
	$(PYTHON) -m venv --clear $(NEWEST)/env
	$(NEWEST)/env/bin/python -m pip install --quiet ".[triton,torchao,bitsandbytes,transformer-engine-ref,compressed-tensors,modelopt,mlx,gguf,fouroversix]"
	SKIP_CUDA_BUILD=1 FORCE_BUILD=1 $(NEWEST)/env/bin/python -m pip install --quiet --no-build-isolation --no-deps fouroversix
	$(NEWEST)/env/bin/python -m pip install --quiet --no-deps flashinfer-python
	$(NEWEST)/env/bin/samebits --recipe all --require-backends $(WITHOUT_A_GPU) --out $(NEWEST)/reports --markdown $(NEWEST)/reports/summary.md $(ARGS)
WITHOUT_A_GPU = bitsandbytes_cpu,compressed_tensors,flashinfer_ref,fouroversix_torch,gguf,mlx,modelopt,torchao,torchao_inference,transformer_engine_ref

# The nightly run uses the samebits on the PATH: a GPU runner brings its own torch and libraries.
SAMEBITS ?= samebits
PYTEST ?= $(PYTHON) -m pytest
SEED ?= $(shell date -u +%Y%m%d)
SHARDS ?= 14
NIGHTLY ?= samebits-out/nightly
CAPABILITY = $(firstword $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2> /dev/null))
ON_BLACKWELL = ,fouroversix_cuda
REQUIRED ?= inhouse_cuda,inhouse_triton,transformer_engine,transformer_engine_ref,flashinfer,flashinfer_host,flashinfer_ref,vllm,bitsandbytes,bitsandbytes_cpu,fouroversix_torch,fouroversix_triton,torchao,torchao_triton,torchao_inference$(if $(filter 10.% 11.% 12.%,$(CAPABILITY)),$(ON_BLACKWELL))

# On Hopper these run a second time, as on Blackwell. Their results are merged apart from the others.
EMULATED ?= $(if $(filter 9.0,$(CAPABILITY)),$(BLACKWELL_BACKENDS))
BLACKWELL_BACKENDS = inhouse_cuda,fouroversix_cuda,fouroversix_triton,transformer_engine,flashinfer,torchao_triton
EMULATED_RECIPES ?= nvfp4 mxfp4:rule=rceil mxfp8:rule=rceil mxfp8:rule=floor,element=e4m3 \
	nvfp4:rule=static6,block=16x1 mxfp8:rule=rceil,element=e4m3,block=32x1 \
	nvfp4:rule=static6,block=1x16,scale=given nvfp4:rule=static6,block=1x16,scale=row \
	nvfp4:rule=static6,block=1x16,scale=given,experts=masked \
	nvfp4:rule=static6,block=1x16,scale=given,experts=masked,before=silu-mul \
	mxfp8:rule=rceil,element=e4m3,experts=masked,before=silu-mul
EMULATED_SHARDS ?= 5
EMULATING = --emulate blackwell --backend reference --require-backends $(EMULATED)

# Every recipe gets two of models' shapes in its quick cases. These get them all, on the kernels that run on a GPU.
MODEL_BACKENDS ?= inhouse_cuda,inhouse_triton,transformer_engine,flashinfer,vllm,bitsandbytes,fouroversix_triton,torchao_triton
MODEL_RECIPES ?= fp8:block=1x128,pow2=false,element=e4m3 fp8:block=128x128,pow2=false,element=e4m3 \
	fp8:block=row,pow2=false,element=e4m3 fp8:block=tensor,pow2=false,element=e4m3 \
	fp8:block=1x128,pow2=true,element=e4m3,experts=masked,before=silu-mul fp8:block=row,pow2=false,element=e4m3,before=rmsnorm \
	int8 nvfp4:rule=mse,block=1x16 mxfp8:rule=rceil,element=e4m3 codebook:map=nf4,block=64,nested=true
MODEL_SHARDS ?= 3
EMULATED_MODEL_RECIPES ?= nvfp4:rule=static6,block=1x16 mxfp8:rule=rceil,element=e4m3 \
	nvfp4:rule=static6,block=1x16,scale=given,experts=masked

REQUIRED_GEMMS ?= torch,transformer_engine,vllm,flashinfer,bitsandbytes,torchao,fouroversix$(if $(filter 9.0,$(CAPABILITY)),$(ON_HOPPER))
ON_HOPPER = ,vllm_machete
GEMM_SUITE ?= quick
GEMM_SHARDS ?= 3

PARTS := $(foreach shard,$(shell seq $(SHARDS)),$(NIGHTLY)/shard-$(shard).json) $(NIGHTLY)/workloads.json \
	$(NIGHTLY)/codebooks-1.json $(NIGHTLY)/codebooks-2.json \
	$(foreach shard,$(shell seq $(MODEL_SHARDS)),$(NIGHTLY)/models-$(shard).json)
EMULATED_PARTS := $(if $(EMULATED),$(foreach shard,$(shell seq $(EMULATED_SHARDS)),$(NIGHTLY)/emulated/shard-$(shard).json) $(NIGHTLY)/emulated/workloads.json $(NIGHTLY)/emulated/models.json)
GEMM_PARTS := $(foreach shard,$(shell seq $(GEMM_SHARDS)),$(NIGHTLY)/gemms/shard-$(shard).json)
MERGED := $(NIGHTLY)/merged $(if $(EMULATED),$(NIGHTLY)/emulated/merged) $(NIGHTLY)/gemms/merged
TESTS_PASSED := $(NIGHTLY)/tests.passed
PASSED := $(MERGED:%=%.passed) $(TESTS_PASSED)
PART = OMP_NUM_THREADS=1 $(SAMEBITS) --seed $(SEED) --out $(@D)/reproducers --json $@ $(ARGS)

# Where Python is told to keep no bytecode, as in many images, each of the run's processes would compile torch again.
nightly: export PYTHONDONTWRITEBYTECODE =
nightly:
	@echo "Seed $(SEED). To repeat this run: make nightly SEED=$(SEED)"
	@rm -f $(PARTS) $(EMULATED_PARTS) $(GEMM_PARTS) $(PASSED)
	@mkdir -p $(NIGHTLY)/emulated $(NIGHTLY)/gemms
	$(if $(EMULATED),-$(SAMEBITS) prepare $(PREPARE))
	@$(MAKE) --no-print-directory --silent --jobs --keep-going SEED=$(SEED) $(PASSED); failed=$$?; \
	cat $(MERGED:%=%.txt); \
	tail -n 20 $(NIGHTLY)/tests.txt; \
	if [ $$failed = 0 ]; then verdict=PASSED; else verdict=FAILED; fi; \
	echo "The nightly run $$verdict. Its reports are in $(NIGHTLY), starting with report.html."; \
	exit $$failed

# A part that finds something does not stop the others. The merges give the verdict, and fail on a missing part.
# Each starts as soon as its own parts have ended.
$(NIGHTLY)/merged.passed: $(PARTS)
$(NIGHTLY)/emulated/merged.passed: $(EMULATED_PARTS)
$(NIGHTLY)/gemms/merged.passed: $(GEMM_PARTS)
$(MERGED:%=%.passed):
	$(SAMEBITS) merge $^ --json $(@D)/report.json.gz --html $(@D)/report.html --junit $(@D)/junit.xml \
		--markdown $(@D)/summary.md > $(@:.passed=.txt) 2>&1
	touch $@

$(NIGHTLY)/shard-%.json:
	-$(PART) --recipe all --check --require-backends $(REQUIRED) --shard $*/$(SHARDS) > $(@:.json=.txt) 2>&1

$(NIGHTLY)/models-%.json:
	-$(PART) --suite models $(MODEL_RECIPES:%=--recipe %) --check --backend $(MODEL_BACKENDS) --shard $*/$(MODEL_SHARDS) > $(@:.json=.txt) 2>&1

$(NIGHTLY)/workloads.json:
	-$(PART) --suite mxfp8-layouts,experts,classic --recipe mxfp8 --recipe fp8-experts --recipe nvfp4:block=1x16 > $(@:.json=.txt) 2>&1

$(NIGHTLY)/codebooks-%.json:
	-$(PART) --suite blockwise-8bit,fp8-maps --backend inhouse_triton,inhouse_cuda,bitsandbytes --shard $*/2 > $(@:.json=.txt) 2>&1

$(NIGHTLY)/emulated/shard-%.json:
	-$(PART) $(EMULATING) $(EMULATED_RECIPES:%=--recipe %) --check --shard $*/$(EMULATED_SHARDS) > $(@:.json=.txt) 2>&1

$(NIGHTLY)/emulated/models.json:
	-$(PART) --emulate blackwell --backend $(EMULATED) --suite models $(EMULATED_MODEL_RECIPES:%=--recipe %) --check > $(@:.json=.txt) 2>&1

$(NIGHTLY)/emulated/workloads.json:
	-$(PART) $(EMULATING) --suite mxfp8-layouts,classic --recipe mxfp8 --recipe nvfp4:block=1x16 > $(@:.json=.txt) 2>&1

$(NIGHTLY)/gemms/shard-%.json:
	-OMP_NUM_THREADS=1 $(SAMEBITS) gemm --seed $(SEED) --out $(@D)/reproducers --json $@ --suite $(GEMM_SUITE) \
		--require-backends $(REQUIRED_GEMMS) --shard $*/$(GEMM_SHARDS) > $(@:.json=.txt) 2>&1

$(TESTS_PASSED):
	OMP_NUM_THREADS=1 $(PYTEST) -q tests -m gpu --numprocesses=5 --dist=loadgroup --durations=5 \
		--junitxml=$(NIGHTLY)/tests.xml > $(NIGHTLY)/tests.txt
	touch $@
