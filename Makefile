PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# The tests start hundreds of processes. Without cached bytecode, each one that imports vLLM takes twice as long to start.
unexport PYTHONDONTWRITEBYTECODE

CLUSTER_PACKAGES := slurmctld slurmd slurm-client munge shellcheck iproute2

.PHONY: setup setup-all apt-packages demo test test-runs test-browser test-second-device test-full-size test-models test-cluster test-vllm setup-gpu test-gpu rehearse-gpu chaos fuzz lint constraints check-gpu-set

setup: $(VENV)/.installed
	@scripts/install-nats-server $(BIN)

$(VENV)/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	@# pip would compile on one core, and the packages' own tests too. A few ship files that are not meant to compile.
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x 'site-packages/.*/tests/' $(VENV)/lib || true
	touch $@

# What the targets of .ci/run would each install on first use, so that `make --jobs` can overlap the installs.
setup-all: $(VENV)/.installed apt-packages .venv-vllm-release/.installed .venv-servers/.installed

apt-packages:
	@scripts/apt-install chromium $(CLUSTER_PACKAGES)

demo: setup
	$(BIN)/rollbus demo

# In the files' order, so that the long test of tests/chaos does not come last.
test: setup
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test-runs: setup
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m runs

test-browser: setup
	@scripts/apt-install chromium
	$(BIN)/pytest -m browser tests/browser

test-full-size: setup
	$(BIN)/pytest --numprocesses 2 -m full_size tests/full_size

test-second-device: setup
	$(BIN)/pytest -m second_device tests/second_device

test-models: setup
	$(BIN)/pytest -m models

test-cluster: setup .venv-servers/.installed
	@scripts/apt-install $(CLUSTER_PACKAGES)
	$(BIN)/pytest -m cluster tests/cluster

test-vllm: setup .venv-vllm/.installed .venv-vllm-release/.installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m 'not cluster and not chaos' tests/vllm tests/producers/engine/test_contract.py

setup-gpu: .venv-gpu/.installed
	@scripts/install-nats-server .venv-gpu/bin

# Without a driver the tests skip, which they can do without the GPU set. The whole runs have a pytest of their own,
# which holds no GPU memory.
HAS_DRIVER := $(shell command -v nvidia-smi)
GPU_BIN := $(if $(HAS_DRIVER),.venv-gpu/bin,$(BIN))
test-gpu: $(if $(HAS_DRIVER),setup-gpu,setup)
	status=0; \
	$(GPU_BIN)/pytest -m gpu tests/gpu/test_trainer.py tests/gpu/test_compiled_ranks.py tests/consumers/trainer/test_ranks.py || status=1; \
	$(GPU_BIN)/pytest -m gpu tests/gpu/test_shapes.py && exit $$status

rehearse-gpu: setup .venv-vllm/.installed
	$(BIN)/pytest -m rehearsal tests/gpu

# Each seed mounts a small disk to fill. In namespaces of its own that needs no root, and no mount can be left behind.
# Two seeds run at once, since a run spends much of its time waiting for time-outs.
chaos: setup
	mkdir -p runs
	unshare --map-root-user --mount $(BIN)/pytest --numprocesses 2 --maxschedchunk 1 -m chaos --verbose --basetemp runs/chaos tests/chaos

FUZZ_SECONDS ?= 60
fuzz: $(VENV)/.installed
	$(BIN)/python -m tests.fuzz --seconds $(FUZZ_SECONDS) $(FUZZ_TARGETS)

.venv-vllm/.installed: tests/vllm/install tests/vllm/overrides.txt
	tests/vllm/install $(PYTHON) .venv-vllm
	touch $@

.venv-gpu/.installed: pyproject.toml constraints-gpu.txt
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --constraint constraints-gpu.txt --editable '.[vllm]' pytest pytest-asyncio pytest-timeout
	touch $@

# The release is built for CUDA. The tests run its Python alone, over the CPU build's dependencies and orjson.
.venv-vllm-release/.installed: .venv-vllm/.installed
	UV_NATIVE_TLS=1 .venv-vllm/bin/uv pip install --quiet --python .venv-vllm/bin/python --no-deps --target $(@D) vllm==0.35.0 orjson==3.13.0
	touch $@

.venv-servers/.installed: tests/cluster/servers.txt
	$(PYTHON) -m venv .venv-servers
	.venv-servers/bin/pip install --quiet --no-compile --requirement $<
	touch $@

lint: $(VENV)/.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

check-gpu-set: $(VENV)/.installed
	$(BIN)/python scripts/gpu_set.py check

# Pins what is installed. A build tag such as +cpu is dropped, so that any build of that version will do.
constraints:
	{ echo '# The versions that `make setup` installs. Written by `make constraints`.'; \
	  $(BIN)/pip freeze --exclude-editable | sed 's/+[a-z0-9.]*$$//'; } > constraints.txt
	$(BIN)/python scripts/gpu_set.py write
