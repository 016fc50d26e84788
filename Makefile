# Each target does all that it needs, from a fresh clone.
#
#   make demo     train a real model, and check that every replica ends with the trainer's weights
#   make test     run the tests;       ARGS='-k planner' goes to pytest
#   make bench    run the benchmark;   ARGS='--size-mib 256' goes to `weightsync bench sync`
#   make lint     ruff and mypy
#   make clean    remove all that was built, but not .venv

BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
NATIVE := $(wildcard _native/*.pyx _native/*.pxd _native/src/*)

.PHONY: demo test bench lint native libfabric clean FORCE
.DELETE_ON_ERROR:
.NOTPARALLEL:

demo: native
	$(BIN)/weightsync run configs/demo.yaml --prepare
	scripts/isolate $(BIN)/weightsync run configs/demo.yaml

test: libfabric .venv/dev.done native
	scripts/isolate $(BIN)/python -m pytest $(ARGS)

bench: libfabric .venv/nixl.done native
	scripts/isolate $(BIN)/weightsync bench sync $(ARGS)

# mypy cannot follow the way that setup.py maps folders to packages, so it reads a tree of links.
lint: .venv/dev.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@rm -rf build/typed && mkdir -p build/typed/weightsync
	@ln -s $(addprefix ../../../,$(wildcard weightsync/*) _native rollout trainers) build/typed/weightsync
	cd build/typed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache -p weightsync

native: build/native.done

libfabric:
	@scripts/install-libfabric

clean:
	rm -rf build dist _native/*.so

.venv/pyvenv.cfg:
	@scripts/make-venv .venv

.venv/job.done: pyproject.toml constraints.txt | .venv/pyvenv.cfg
	$(INSTALL) 'setuptools>=77' 'Cython>=3.1' --editable '.[job]'
	@touch $@

.venv/dev.done: .venv/job.done
	$(INSTALL) --editable '.[dev]'
	@touch $@

# Its dependencies would replace torch. Without it, the benchmark skips NIXL and says so.
.venv/nixl.done: .venv/job.done
	$(INSTALL) --no-deps nixl-cu12 && touch $@ || true

build/native.done: .venv/job.done setup.py $(NATIVE) build/libfabric.sum
	$(BIN)/python setup.py --quiet build_ext --inplace --force
	@touch $@

# Changes when the headers come, go or change. Their dates would not tell, since packages keep old ones.
build/libfabric.sum: FORCE
	@mkdir -p build
	@echo '#include <rdma/fabric.h>' | $(CC) $(CPPFLAGS) $(CFLAGS) -E -dD - 2>/dev/null | cksum >$@.new
	@cmp -s $@.new $@ && rm $@.new || mv $@.new $@
