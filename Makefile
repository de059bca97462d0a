# Every target sets up what it needs under .venv, from the versions in $(PINS).

PYTHON ?= python3
LISTEN ?= 127.0.0.1:50051
BIN := .venv/bin
PINS := deploy/constraints.txt
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint $(PINS)

# Stubs load on any runtime at least as new as their generator, so an old one fits most users.
GENERATOR := grpcio-tools==1.71.0 grpcio==1.71.0 protobuf==5.29.6 mypy-protobuf==3.6.0
PROTOC := PATH="$(CURDIR)/.venv/protoc/bin:$$PATH" python -m grpc_tools.protoc -Iprotos
PROTOS := protos/gpustat_svc/v1/*.proto protos/gpustat_svc/kubelet/v1/*.proto
RELEASED_PROTOS := tests/released/protos.binpb
stubs = $(PROTOC) --python_out=$1 --mypy_out=quiet:$1 $(PROTOS) && \
	$(PROTOC) --grpc_python_out=$1 --mypy_grpc_out=quiet:$1 protos/gpustat_svc/v1/gpu_stats.proto

.PHONY: run test simulate test-install test-e2e test-gpu bench lint generate check-generated picture record-release

run: .venv/.installed ## Serve this machine's GPUs, or the simulated node where there is no driver.
	@exec $(BIN)/python deploy/demo.py $(LISTEN)

test: .venv/.installed-test ## Run the tests. They need no GPU.
	$(BIN)/python -m compileall -q gpustat_svc clients/python tests # Once, and not in every worker.
	$(BIN)/pytest -n 6 $(ARGS) # Most tests wait for timers, so there are more processes than cores.

simulate: .venv/.installed-test ## Run the agent on a model of a node, with new seeds or one of them.
	$(BIN)/python -m tests.simulation $(ARGS)

test-install: .venv/.installed-test .venv/.installed-lint ## Install a wheel and a git URL into clean environments.
	$(BIN)/pytest -n 2 -m install $(ARGS)

test-e2e: .venv/.installed-test ## Run the deployments on real runtimes, a kubelet and systemd. Needs root.
	tests/e2e/prepare.sh build/e2e
	$(BIN)/pytest -m e2e tests/e2e $(ARGS)

test-gpu: .venv/.installed-test ## Compare with nvidia-smi and the CUDA driver on a real GPU.
	$(BIN)/pytest -m gpu $(ARGS)

bench: .venv/.installed-test .venv/.installed-bench ## Measure what docs/performance.md reports.
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/.installed-lint .venv/.installed-test check-generated ## Check style, types, imports and protos. Needs buf.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	buf lint protos
	buf breaking protos --against $(RELEASED_PROTOS)

record-release: .venv/.installed-test ## Add today's API to what later versions must keep. Needs buf.
	GPUSTAT_RECORD_RELEASE=1 $(BIN)/pytest tests/released -k "not fails"
	buf build protos --path protos/gpustat_svc/v1 --exclude-source-info --output $(RELEASED_PROTOS)

generate: .venv/protoc/.installed ## Write the generated code anew from protos/.
	rm -f gpustat_svc/v1/*_pb2* gpustat_svc/kubelet/v1/*_pb2*
	$(call stubs,.)

picture: .venv/.installed-test ## Draw the pictures in docs/ anew. It takes 5 minutes.
	$(BIN)/python docs/picture.py
	$(BIN)/python docs/web_picture.py

check-generated: .venv/protoc/.installed
	rm -rf build/stubs && mkdir -p build/stubs
	$(call stubs,build/stubs)
	for package in gpustat_svc/v1 gpustat_svc/kubelet; do \
		diff -ru -x __init__.py -x __pycache__ $$package build/stubs/$$package || exit; \
	done

.venv/.installed: pyproject.toml $(PINS)
	$(PYTHON) -m venv .venv
	$(PIP) --editable .
	@touch $@

.venv/.installed-%: .venv/.installed
	$(PIP) --editable '.[$*]'
	@touch $@

.venv/protoc/.installed: Makefile
	$(PYTHON) -m venv .venv/protoc
	.venv/protoc/bin/pip install --quiet --disable-pip-version-check $(GENERATOR)
	@touch $@
