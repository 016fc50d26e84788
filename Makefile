# Each target does all that it needs, from a fresh clone.
#
#   make demo     train a real model, and check that every replica ends with the trainer's weights
#   make test     run the tests;       ARGS='-k planner' goes to pytest
#   make test-slow  run the long tests that `make test` leaves out;  ARGS goes to pytest
#   make test-rdma  run the tests of verbs, on this machine's NICs or else on Soft-RoCE in QEMU;  ARGS goes to pytest
#   make test-gpu   run the tests that need a GPU
#   make test-vllm VLLM=DIR  run the tests against the vLLM in the virtual environment DIR;  ARGS goes to pytest
#   make bench    run the benchmark;   ARGS='--size-mib 256' goes to `weightsync bench sync`
#   make bench-engine  run the engine's benchmark;  ARGS='--sizes 1M' goes to `weightsync bench engine`
#   make simulate run the protocol under 100,000 seeds of faults;  ARGS='--seed 7' replays one
#   make chaos    kill, freeze and cut off real processes;  ARGS='--faults 20 --seed 1'
#   make soak     check that 10,000 syncs leak nothing;     ARGS='--syncs 1000'
#   make drift    train for 1,000 steps with deltas, relays and faults;  ARGS='--steps 200'
#   make sanitize run the native code's tests under AddressSanitizer and UBSan
#   make lint     ruff, mypy and the import rules
#   make reference  write docs/reference.md from the docstrings
#   make clean    remove all that was built, but not .venv

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt

.PHONY: demo test test-slow test-rdma test-gpu test-vllm bench bench-engine simulate chaos soak drift sanitize lint reference libfabric libibverbs seaweedfs smollm2 clean FORCE
.DELETE_ON_ERROR:
# Prerequisites run in the order written: headers, then packages, then the compiler.
.NOTPARALLEL:

demo: .venv/job.done build/native.done
	$(BIN)/weightsync run configs/demo.yaml --prepare
	scripts/isolate $(BIN)/weightsync run configs/demo.yaml

# Three processes keep two cores busy, since many tests wait. ARGS=-n0 uses one.
test test-slow: libfabric .venv/dev.done .venv/megatron.done build/native.done seaweedfs
	scripts/isolate $(BIN)/python -m pytest -n3 -m '$(if $(filter test,$@),not )slow' $(ARGS)

test-slow: smollm2

test-rdma: libfabric libibverbs .venv/dev.done build/native.done
	scripts/test-rdma $(ARGS)

test-gpu: .venv/dev.done build/native.done
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("error: torch sees no GPU")'
	$(BIN)/python -m pytest -m gpu tests/gpu tests/weightsync/bench $(ARGS)

# SmolLM2 is fetched first, since nothing can be reached from the tests.
test-vllm: libfabric build/headers.sum
	@[ -x "$(VLLM)/bin/python" ] || { echo "error: set VLLM to a virtual environment that has vLLM" >&2; exit 1; }
	scripts/overlay-venv $(VLLM)/bin/python build/vllm
	build/vllm/bin/python -m pip install --quiet peft 'trl>=1.20,<1.22' 'ray[default]'
	-build/vllm/bin/python -m tests.vllm.download
	scripts/isolate build/vllm/bin/python -m pytest --confcutdir=tests/vllm tests/vllm $(ARGS)

bench: libfabric .venv/job.done .venv/nixl.done build/native.done
	scripts/isolate $(BIN)/weightsync bench sync $(ARGS)

bench-engine: libfabric .venv/job.done .venv/nixl.done build/native.done
	$(BIN)/weightsync bench engine $(ARGS)

simulate: .venv/dev.done build/native.done
	$(BIN)/python -m tests.simulator --seeds 100000 --jobs $$(nproc) $(ARGS)

chaos: libfabric .venv/dev.done build/native.done
	scripts/isolate $(BIN)/python -m tests.chaos $(ARGS)

soak: libfabric .venv/dev.done build/native.done
	scripts/isolate $(BIN)/python -m tests.chaos.soak $(ARGS)

drift: libfabric .venv/dev.done build/native.done
	scripts/isolate $(BIN)/python -m tests.chaos.drift $(ARGS)

sanitize: libfabric .venv/dev.done
	scripts/sanitize $(ARGS)

# mypy and import-linter cannot follow the way that setup.py maps folders to packages, so they read a tree of links.
# In it, each compiled module's stub also stands for its source.
lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@rm -rf build/typed && mkdir -p build/typed/weightsync
	@ln -s $(addprefix ../../../,$(wildcard weightsync/*) rollout trainers) build/typed/weightsync
	@mkdir build/typed/weightsync/_native && cd build/typed/weightsync/_native && ln -s ../../../../_native/*.py* . && \
		for stub in *.pyi; do ln -s $$stub $${stub%i}; done
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p weightsync
	cd build/typed && ../../$(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml

reference: .venv/dev.done build/native.done
	$(BIN)/python -m tests.interface.reference

libfabric:
	@scripts/install-headers tcp rdma/fabric.h libfabric-dev

libibverbs:
	@scripts/install-headers verbs infiniband/verbs.h libibverbs-dev

seaweedfs: .venv/pyvenv.cfg
	@scripts/install-seaweedfs

# Nothing can be reached from the tests. Without it, the one that needs it is skipped.
smollm2: .venv/dev.done
	-$(BIN)/python -m tests.vllm.download

clean:
	rm -rf build dist _native/*.so

.venv/pyvenv.cfg:
	@scripts/make-venv .venv

# Installing also compiles.
.venv/job.done .venv/dev.done: .venv/%.done: pyproject.toml constraints.txt | .venv/pyvenv.cfg build/headers.sum
	$(INSTALL) 'setuptools>=77' 'Cython>=3.1' --editable '.[$*]'
	@touch $@ build/native.done

# Its dependencies could replace torch. Without it, the benchmark skips NIXL and says so.
.venv/nixl.done: constraints.txt | .venv/pyvenv.cfg
	-$(INSTALL) --no-deps nixl-cu12 && touch $@

# Its dependencies are for GPUs, and the tests need none of them.
.venv/megatron.done: constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) --no-deps megatron-core
	@touch $@

build/native.done: setup.py $(wildcard _native/*.pyx _native/*.pxi _native/src/*/* _native/src/*/*/*) build/headers.sum
	$(BIN)/python setup.py --quiet build_ext --inplace --force
	@touch $@

# Changes when the headers come, go or change. Their dates would not tell, since packages keep old ones.
build/headers.sum: FORCE
	@mkdir -p build
	@sum=$$(for header in rdma/fabric.h infiniband/verbs.h; do \
		echo "#include <$$header>" | $(CC) $(CPPFLAGS) $(CFLAGS) -E -dD - 2>/dev/null; done | cksum); \
	[ "$$sum" = "$$(cat $@ 2>/dev/null)" ] || echo "$$sum" >$@
