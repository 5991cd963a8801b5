# Every target sets up what it needs, in .venv. Nothing is installed anywhere else.

PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
BIN := .venv/bin
PIP := $(BIN)/python -m pip --disable-pip-version-check
BUILD := build/dev
# OFF compiles file by file: four times the work at first, and less after a change to one file.
UNITY ?= ON
OWN_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(PATH)
# A compiler that includes PyTorch's headers takes up to 3 GiB.
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell n=$$(getconf _NPROCESSORS_ONLN); echo $$((n < 4 ? n : 4)))

SANITIZED_TESTS ?= tests/record/test_random_programs.py tests/kernels/test_kernels.py
CXX_FILES := $(shell find include src python/csrc tests examples -name '*.h' -o -name '*.cpp')

.PHONY: build demo test test-cpp test-cuda gpu test-long test-install test-versions wheel
.PHONY: check-rules bench sanitize docs lint format clean
.DEFAULT_GOAL := test

build: .venv/built

# make demo TEXT=book.txt
demo: build
	$(BIN)/python -m wholebatch.demo $(if $(TEXT),"$(TEXT)")

test: test-cpp test-cuda
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

test-cuda: build .venv/test-tools
	OMP_NUM_THREADS=1 $(BIN)/python tests/cuda_mock.py -m pytest -n auto --maxprocesses 4 --device cuda \
		--programs 20 tests/cuda tests/block tests/plan tests/record tests/rules tests/run

# Takes $(PYTHON) as it is, with its own PyTorch, and not .venv.
gpu:
	PATH="$(OWN_PATH)" $(PYTHON) tools/gpu_check.py $(GPU_FLAGS)

# The LibTorch tests and the example are a project of their own, which finds an installed package.
test-cpp: build
	$(BUILD)/plan_tests
	$(BIN)/cmake --build $(BUILD) --target wholebatch
	$(BIN)/cmake --install $(BUILD) --component cpp --prefix "$(CURDIR)/build/cpp/prefix"
	$(BIN)/cmake -S tests/libtorch -B build/cpp/tests -G Ninja -DCMAKE_PREFIX_PATH="$(CURDIR)/build/cpp/prefix"
	$(BIN)/cmake --build build/cpp/tests
	$(BIN)/ctest --test-dir build/cpp/tests --output-on-failure

test-long: build .venv/test-tools
	$(BIN)/python -m pytest -m slow
	$(BIN)/python -m pytest tests/record/test_random_programs.py --programs 2000

# Installs the wheel, and the last commit from Git, into new environments, and runs the demo.
test-install: build wheel .venv/test-tools
	WHOLEBATCH_TEST_INSTALL=1 $(BIN)/python -m pytest -m slow tests/install

# The oldest and the newest release of each library. make test-versions CASES="oldest torch-2.13"
test-versions: wheel
	$(BIN)/python tools/check_versions.py --newest-python $(NEWEST_PYTHON) $(CASES)

# One wheel in dist, with an engine for each supported PyTorch.
wheel: .venv/wheel-tools
	$(BIN)/python tools/build_wheel.py --jobs $(CMAKE_BUILD_PARALLEL_LEVEL)

check-rules: build .venv/test-tools
	$(BIN)/python tools/check_rules.py

bench: build .venv/test-tools
	$(BIN)/python benchmarks/peers.py --plot build/peers.png
	$(BIN)/python benchmarks/compiled.py
	$(BIN)/python benchmarks/products.py
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/long_row.py --plot build/long_row.png

# Python itself is not instrumented, so the runtime is preloaded. -S hides the ordinary build.
sanitize: .venv/test-tools
	$(PIP) install -q --no-build-isolation --no-deps --upgrade --target build/sanitize/site . \
		--config-settings=build-dir=build/sanitize --config-settings=install.strip=false \
		--config-settings=cmake.define.WHOLEBATCH_TESTS=ON \
		--config-settings=cmake.define.WHOLEBATCH_SANITIZE=ON
	build/sanitize/plan_tests
	ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		PYTHONPATH=build/sanitize/site:$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])') \
		$(BIN)/python -S -m pytest --capture=sys $(SANITIZED_TESTS)

# The site, in build/docs. A link that leads nowhere is an error.
docs: build .venv/lint-tools .venv/test-tools
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/docs

lint: docs
	clang-format --dry-run --Werror $(CXX_FILES)
	ruff check
	ruff format --check
	mypy
	$(BIN)/python tools/tidy.py $(BUILD)

format: .venv/lint-tools
	clang-format -i $(CXX_FILES)
	ruff check --fix --quiet --exit-zero
	ruff format

clean:
	rm -rf build .venv/built

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "wholebatch needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/build-tools: requirements/build.txt | $(BIN)/python
	@echo "==> Downloading PyTorch and the build tools from PyPI into .venv (about 3 GB on Linux, once)"
	$(PIP) install -r $<
	@touch $@

.venv/test-tools: requirements/test.txt .venv/build-tools
	@echo "==> Downloading pytest and the libraries that the tests run against, from PyPI"
	$(PIP) install -q -r $< -c requirements/build.txt
	$(BIN)/python tools/fetch_learn2learn.py
	@touch $@

.venv/wheel-tools: requirements/wheel.txt | $(BIN)/python
	$(PIP) install -q -r $<
	@touch $@

.venv/lint-tools: requirements/lint.txt .venv/build-tools
	@echo "==> Downloading the linters from PyPI"
	$(PIP) install -q -r $<
	@touch $@

.venv/built: .venv/build-tools $(CXX_FILES) CMakeLists.txt $(wildcard cmake/*) pyproject.toml
	@echo "==> Compiling wholebatch (a few minutes the first time)"
	$(PIP) install -q --no-build-isolation --no-deps --editable . --config-settings=build-dir=$(BUILD) \
		--config-settings=cmake.define.WHOLEBATCH_TESTS=ON \
		--config-settings=cmake.define.CMAKE_UNITY_BUILD=$(UNITY)
	@touch $@
