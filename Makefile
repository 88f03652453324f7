PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
FBGEMM ?= 1.8.0
TORCHREC ?= 1.8.0
BIN := $(VENV)/bin
STUBS ?= .
QUICK := -n 3 --dist loadfile -m "not slow"
NEXT := VENV=.venv-next TORCH=2.14.1 FBGEMM=1.9.0 TORCHREC=1.9.2

# `make test` checks our own logic. On other versions, CI runs only the files that lean hardest on
# the dependencies: on gRPC, RocksDB, Numba and the file formats, or on the insides of torch.
files = $(patsubst %,tests/$(1)/test_%.py,$(2))
ON_LOWEST := tests/ps_core \
	$(call files,ps_server,backpressure cold_store daemon engine lookup_stream security service slices) \
	$(call files,ps_client,aio client lookups scans side_calls text_keys) \
	$(call files,ps_client/backup,backup bucket) \
	$(call files,ps_tools,export import_parquet import_tensors report secrets) \
	$(call files,trainer_hooks,resume)
ON_NEWEST := tests/ps_core \
	$(call files,ps_server,daemon) \
	$(call files,ps_client,aio) \
	$(call files,trainer_hooks,allocations clock collisions_and_pools compiling flags fsdp memory) \
	$(call files,trainer_hooks,pipelines plain_models resume resume_sharded sharding tbe) \
	$(call files,trainer_hooks/ssd,bags torchrec) \
	$(call files,serving_hooks,changed_models collisions converted replica)

.PHONY: setup setup-next demo test test-slow test-cuda test-next test-lowest test-newest lint
.PHONY: docs stubs bench chaos soak fuzz

setup: $(VENV)/.ready

# TorchRec goes in without its dependencies: it asks for the CUDA build of FBGEMM, which would
# overwrite the CPU build and then fail to import without a driver.
$(VENV)/.ready: requirements/dev.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements/dev.txt torch==$(TORCH) fbgemm-gpu-cpu==$(FBGEMM)
	$(BIN)/pip install -q --no-deps torchrec==$(TORCHREC) -e .
	$(BIN)/python -m compileall -q ps_* *_hooks tests
	touch $@

demo: setup
	$(BIN)/ps-demo

test: setup
	$(BIN)/pytest $(QUICK) $(ARGS)

test-slow: setup
	$(BIN)/pytest -n 2 --dist loadfile -m slow $(ARGS)

# In the environment that is active, since `setup` installs the CPU build of FBGEMM.
test-cuda:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch sees no GPU')"
	$(PYTHON) -m pytest tests/cuda $(ARGS)

setup-next:
	$(MAKE) setup $(NEXT)

test-next:
	$(MAKE) test $(NEXT) ARGS="-m torchrec $(ARGS)"

.venv-lowest/.ready: $(VENV)/.ready .ci/other-versions
	.ci/other-versions lowest .venv-lowest
	touch $@

.venv-newest/.ready: $(VENV)/.ready .ci/other-versions
	$(MAKE) setup-next
	.ci/other-versions newest .venv-newest
	touch $@

test-lowest: .venv-lowest/.ready
	.venv-lowest/bin/python -m pytest $(QUICK) $(ON_LOWEST) $(ARGS)
	.venv-lowest/bin/python -m pytest tests/serving_hooks/valkey/test_following.py -k chosen_tables

test-newest: .venv-newest/.ready
	.venv-newest/bin/python -m pytest $(QUICK) $(ON_NEWEST) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: setup
	$(BIN)/mkdocs build --strict

# Stubs refuse any gRPC or protobuf older than their generator, which so sets the floors in
# pyproject.toml. It goes in without its dependencies, which would downgrade both.
stubs: setup
	$(BIN)/pip install -q --no-deps grpcio-tools==1.67.1
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=$(STUBS) --pyi_out=$(STUBS) \
		proto/ps_core/v1/*.proto proto/ps_server/v1/*.proto
	$(BIN)/python -m grpc_tools.protoc -Iproto --grpc_python_out=$(STUBS) proto/ps_core/v1/service.proto

bench: setup
	$(BIN)/python -m benchmarks $(ARGS)

chaos: setup
	$(BIN)/python -m tests.chaos --faults 1000 $(ARGS)

soak: setup
	$(BIN)/python -m tests.chaos.soak $(ARGS)

fuzz: setup
	$(BIN)/pip install -q atheris
	for parser in batch cursor log criteo; do $(BIN)/python -m tests.fuzz $$parser $(ARGS) || exit; done
