# Needs only make and Python 3.11 or newer. Choose another interpreter with PYTHON=python3.13.
PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
NATIVE := squnitary/_compiler/native
VECTOR_BYTES ?= 16
THREADED_TESTS ?= tests/native/test_concurrency.py tests/native/test_probe.py
SANITISED_TESTS ?= $(THREADED_TESTS) tests/native/test_boundary.py tests/queries/test_soft_evidence.py \
	tests/native/test_sequence_kernel.py tests/native/test_changes.py tests/queries/test_mode.py
SANITISED_BUILD = CXX=g++ $(BIN)/python $(NATIVE)/build.py --vector-bytes $(VECTOR_BYTES) --objects build/objects
PORTABLE_TESTS ?= $(addprefix tests/queries/test_,$(addsuffix .py,\
	exact posterior continuous soft_evidence masks sampling leave_one_out lost_units hard_models))
CUDA := .venv-cuda
ARM := build/arm
ARM_TESTS ?= tests/native/test_shapes.py tests/native/test_sequence_kernel.py tests/native/test_probe.py
CPP := $(wildcard $(NATIVE)/kernels/*)

.PHONY: demo test test-slow test-portable lint sanitise sanitise-threads test-arm h100 notebooks docs wheel install

demo: $(INSTALLED)
	$(BIN)/python scripts/demo.py

test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 -m "not slow"

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 -m slow

# The tests of the queries once more, on the back end of a GPU, which takes far longer to compile.
test-portable: $(INSTALLED)
	SQUNITARY_BACKEND=portable $(BIN)/python -m pytest -n 2 -m "not portable" $(PORTABLE_TESTS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/pyright
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/python $(NATIVE)/build.py --tidy $(BIN)/clang-tidy

# Tests on kernels that stop at a bad access or at undefined behaviour. It needs GCC. Python is not
# built with the sanitiser, so its library and C++'s are loaded first. --capture=sys lets a report
# reach the terminal.
sanitise: $(INSTALLED)
	$(SANITISED_BUILD) --sanitised address --output build/address
	SQUNITARY_KERNELS=$(abspath build/address/kernels_$(VECTOR_BYTES).so) ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		$(BIN)/python -m pytest --capture=sys $(SANITISED_TESTS)

# The same for data races. jaxlib is not instrumented, so only the kernels' own accesses count.
sanitise-threads: $(INSTALLED)
	$(SANITISED_BUILD) --sanitised thread --output build/thread
	SQUNITARY_KERNELS=$(abspath build/thread/kernels_$(VECTOR_BYTES).so) \
		TSAN_OPTIONS="ignore_noninstrumented_modules=1 halt_on_error=1" \
		LD_PRELOAD="$$(g++ -print-file-name=libtsan.so)" \
		$(BIN)/python -m pytest --capture=sys $(THREADED_TESTS)

# The kernels' tests on an emulated ARM CPU. It needs Debian's qemu-user and g++-aarch64-linux-gnu.
test-arm: $(INSTALLED) $(ARM)/python
	CXX=aarch64-linux-gnu-g++ $(BIN)/python $(NATIVE)/build.py --vector-bytes 16 --objects build/objects --output $(ARM)
	SQUNITARY_KERNELS=$(abspath $(ARM)/kernels_16.so) $(ARM)/python -m pytest \
		-W error::RuntimeWarning:squnitary -m "not portable and not slow" $(ARM_TESTS)

$(ARM)/python:
	mkdir -p $(ARM)
	PYTHON=$(BIN)/python scripts/arm_python.sh $(ARM)

# Compiles for an H100, which need not be here, and fails above the budgets. Its environment holds
# only what a machine with a GPU must have. The counts depend on XLA's version, so that is fixed.
h100: $(CUDA)/.installed
	PYTHONPATH=. $(CUDA)/bin/python benchmarks/h100.py $(PROGRAMS)

$(CUDA)/.installed:
	$(PYTHON) -m venv $(CUDA)
	$(CUDA)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
		'jax[cuda13]==0.10.2' equinox lazy-loader optax tqdm
	touch $@

notebooks: $(INSTALLED)
	PATH="$(abspath $(BIN)):$$PATH" jupyter execute --inplace notebooks/*.ipynb

# The manual as a site, in build/docs. A warning is an error.
docs: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check furo latex2mathml myst-nb sphinx
	$(BIN)/python -m sphinx --quiet --fail-on-warning --fresh-env --conf-dir docs . build/docs

# A Linux wheel in dist/, with the manylinux tag that its libraries allow.
wheel: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check auditwheel patchelf
	rm -rf build/wheel
	$(BIN)/python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir build/wheel .
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(NATIVE)/build.py $(CPP)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable '.[dev]'
	-$(BIN)/python -W ignore -m compileall -qq -j 0 -x /tests/ .venv/lib  # pip would use one core
	touch $@
