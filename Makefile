# Each target installs what it needs with uv, for the Python in .python-version and at the versions in constraints.txt.
PYTHON ?= python3
# A dependency of the peer, ruranges, has no wheels for Python 3.14 or later.
PEER_PYTHON ?= 3.12
MICROMAMBA ?= micromamba
UV_VERSION := 0.14.1
UV := .venv-uv-$(UV_VERSION)/bin/uv
OLDEST_TRITON := 3.3.1
BIN := .venv/bin

.PHONY: help demo test test-floors test-tritons gpu lint constraints bench bench-update bench-epoch bench-annotations \
	bench-workflow install-runtime install-dev install-peer install-floors
.NOTPARALLEL:

help:
	@echo "make demo               score a simulated model and two baselines, and write the report demo.html"
	@echo "make test               run the tests"
	@echo "make test-floors        run the core tests on the oldest versions that are supported (needs micromamba)"
	@echo "make test-tritons       run the GPU kernels' core tests on the oldest Triton, without a GPU (needs micromamba)"
	@echo "make gpu                run the CUDA tests and GPU benchmarks with your PYTHON, and write gpu-results.txt"
	@echo "make lint               check style, types and imports"
	@echo "make constraints        pin the latest release of each library in constraints.txt"
	@echo "make bench              time the metrics beside gene-calling-benchmark (PEER_PYTHON names a Python 3.12 or 3.13)"
	@echo "make bench-update       time one update, with and without decoding, beside argmax"
	@echo "make bench-epoch        time an epoch on whole sequences (ARGS='--measure memory' for its memory and disk)"
	@echo "make bench-annotations  time two annotation files beside gffcompare (ARGS='--gffcompare PATH')"
	@echo "make bench-workflow     time files, reports and figures at a human genome's size (needs 4 GB in TMPDIR)"
	@echo "ARGS='...' is passed on to the demo, pytest or the benchmark."

demo: install-runtime
	$(BIN)/python -m gtbench_torch demo --html demo.html $(ARGS)

# uv compiles no bytecode. If Python may not cache it either, each of the tests' subprocesses compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

test: install-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

CORE_TESTS := $(patsubst %,tests/%.py,engine/test_expected data/test_annotation_columns metrics/test_contract \
	metrics/test_input metrics/test_stitched compat/test_stored compat/test_stored_genome \
	compat/test_stored_pending_scores ops/test_segments) \
	tests/data/test_genomes.py::test_every_form_of_a_file_gives_the_same_windows \
	tests/lightning/test_lightning.py::test_either_packages_trainer_takes_the_callback
test-floors: install-floors
	.venv-floors/bin/python -m pytest -n 2 --dist loadfile -k 'not triton and not cuda' $(CORE_TESTS) $(ARGS)

# Triton stays outside the environment, so that test-floors runs without it. Its cache is empty, since a kernel that is
# not compiled cannot warn.
test-tritons: install-floors
	$(UV) pip install --quiet --python .venv-floors --no-deps --target .tritons/$(OLDEST_TRITON) triton==$(OLDEST_TRITON)
	cache=$$(mktemp -d) && trap 'rm -rf "$$cache"' EXIT && \
		TRITON_CACHE_DIR=$$cache PYTHONPATH=$(CURDIR)/.tritons/$(OLDEST_TRITON) .venv-floors/bin/python -m pytest \
		-n 2 --dist loadfile --triton=$(OLDEST_TRITON) -m any_triton tests/gpu_simulator tests/ops/test_triton*.py \
		tests/ops/test_segments.py $(ARGS)

gpu:
	@$(PYTHON) -m benchmarks.gpu $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: install-runtime install-peer
	$(BIN)/python -m benchmarks.peer --peer-python .venv-peer/bin/python $(ARGS)

bench-workflow: install-runtime install-peer
	$(BIN)/python -m benchmarks.workflow --peer-python .venv-peer/bin/python $(ARGS)

bench-update bench-epoch bench-annotations: bench-%: install-runtime
	$(BIN)/python -m benchmarks.$* $(ARGS)

constraints: $(UV)
	$(UV) pip compile --quiet --upgrade --universal --python-version $(shell cat .python-version) --no-annotate \
		--custom-compile-command 'make constraints' --output-file constraints.txt \
		pyproject.toml --all-extras --group dev --group peer

$(UV):
	$(PYTHON) -m venv --clear .venv-uv-$(UV_VERSION)
	$(@D)/python -m pip install --quiet --disable-pip-version-check uv==$(UV_VERSION)

# Installs the requirements $(2) into the virtual environment $(1). $(3) has further options for `uv venv`.
install = @echo "Checking $(1); the first installation takes a few minutes." && \
	$(UV) venv --quiet --allow-existing $(3) $(1) && \
	$(UV) pip install --quiet --python $(1) --constraints constraints.txt --build-constraints constraints.txt $(2)

install-runtime: $(UV)
	$(call install,.venv,--editable .)

# The tests run Triton's kernels without a GPU too. The cuda extra adds Triton to a CPU build of torch.
install-dev: $(UV)
	$(call install,.venv,--editable . --requirements pyproject.toml --all-extras --group dev)

install-peer: $(UV)
	$(call install,.venv-peer,--group peer,--python $(PEER_PYTHON))

install-floors: $(UV) .venv-floors/.created
	$(UV) pip install --quiet --python .venv-floors --constraints constraints-floors.txt \
		--editable '.[lightning]' --group test

# conda-forge has Python 3.12 and a small CPU build of the oldest torch, whose wheel needs gigabytes of CUDA libraries.
get_floor = $(shell grep '^$(1)==' constraints-floors.txt | cut -d= -f3)
.venv-floors/.created: constraints-floors.txt
	@command -v $(MICROMAMBA) >/dev/null || \
		{ echo "The oldest torch is installed by micromamba: pass MICROMAMBA=/path/to/micromamba" >&2; exit 1; }
	rm -rf $(@D)
	$(MICROMAMBA) create --yes --quiet --prefix ./$(@D) --override-channels --channel conda-forge \
		python=3.12 'pytorch=$(call get_floor,torch)=cpu_generic*' numpy=$(call get_floor,numpy)
	@touch $@
