PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PORT ?= 8080
# Installed first, so that the range in pyproject.toml does not fetch some other build.
TORCH ?= torch==2.13.0
# The Dockerfile's target: gaudi, gaudi-optimum or cpu.
TARGET ?= gaudi
IMAGE ?= tgi-hpu:$(TARGET)
DOCKER ?= docker
HELM ?= helm
MANIFEST ?= deploy/kubernetes/server.yaml
# Test files that run at once; 0 runs them in this process.
WORKERS ?= 2
# Where accelerator-tests runs: auto (a Gaudi card, or else a GPU), stand-in or cpu.
ACCELERATOR ?= auto

BIN := $(VENV)/bin

.PHONY: run test server-tests accelerator-tests release-tests bytecode lint format rebase benchmark image manifest protos

# To serve other hosts too: ARGS="--hostname 0.0.0.0 --api-key KEY".
run: $(VENV)/.product
	$(BIN)/text-generation-launcher --model-id $(MODEL) --hostname 127.0.0.1 --port $(PORT) $(ARGS)

test: $(VENV)/.dev bytecode
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup $(ARGS)

# The tests that start real servers and commands: parallelism, the shard protocol, restarts, doctor and so on.
server-tests: $(VENV)/.dev bytecode
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup --servers -m servers $(ARGS)

# A new environment keeps the machine's own torch, such as that of Intel's image, or else gets the CUDA build.
accelerator-tests: TORCH = torch
accelerator-tests: VENV_FLAGS = --system-site-packages
accelerator-tests: $(VENV)/.dev bytecode
	HF_HUB_OFFLINE=1 $(BIN)/pytest server/tests/accelerator --accelerator $(ACCELERATOR) $(ARGS)

# It goes on from where the last run on this code ended. With MINUTES=30, it starts no test after that long.
release-tests: $(VENV)/.release bytecode
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup --release --resume $(MINUTES:%=--time-budget %) $(ARGS)

# Where PYTHONDONTWRITEBYTECODE is set, each process that a test starts would compile the source anew.
bytecode: $(VENV)/.product
	@$(BIN)/python -m compileall -q */tgi_*/ testing

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=patches $(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

# With TRANSFORMERS=RELEASE or TGI=PATH, and ACCEPT=1 to record the result.
rebase: $(VENV)/.dev
	@PYTHONPATH=patches $(BIN)/python -m tgi_rebase

benchmark: MODEL = HuggingFaceTB/SmolLM2-360M-Instruct
benchmark: $(VENV)/.benchmark
	$(BIN)/text-generation-benchmark peers --model-id $(MODEL) $(ARGS)

image:
	$(DOCKER) build --target $(TARGET) --tag $(IMAGE) $(ARGS) .

# The manifest is written only if the chart renders.
manifest:
	text=$$($(HELM) template tgi-hpu deploy/helm --set flags.max-total-tokens=4096) && printf '%s\n' \
	    '# An autoscaled deployment with one Gaudi card for each pod. `make manifest` generates it from deploy/helm.' \
	    "$$text" > $(MANIFEST)

protos: $(VENV)/.dev
	cd server/tgi_server/protocol && $(abspath $(BIN))/python -m grpc_tools.protoc -I. --descriptor_set_out=shard.desc shard_v3.proto shard_v2.proto

$(VENV)/.product: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV_FLAGS) $(VENV)
	$(BIN)/pip install --quiet $(TORCH)
	$(BIN)/pip install --quiet --editable .
	touch $@

# The client pins huggingface-hub below 1, which would drag transformers down with it.
$(VENV)/.dev: $(VENV)/.product
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps text-generation==0.7.0
	touch $@

$(VENV)/.release: $(VENV)/.dev
	$(BIN)/pip install --quiet --editable ".[release]"
	touch $@

$(VENV)/.benchmark: $(VENV)/.product
	$(BIN)/pip install --quiet --editable ".[benchmark]"
	touch $@
