# Short ways to the usual jobs. CMake does the building.
BUILD ?= build
VENV ?= .venv
PYTHON ?= python3
PREFIX ?= /usr/local
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
PYTEST_FLAGS ?=

export BUILD
MAKEFLAGS += --no-print-directory
PYTEST = $(VENV)/bin/python -m pytest -n $(JOBS) $(PYTEST_FLAGS)
DIGITS = examples/digits
C_FILES = $(shell find src include integrations python tests examples -regex '.*\.\(c\|h\|cu\|cuh\|cpp\|hpp\)')

.PHONY: all run test test-full test-programs lint format install clean

# $(call require,PROGRAM,PACKAGE)
require = command -v $(1) >/dev/null || { echo "Kiln needs $(1) (on Debian: apt install $(2); on Fedora: dnf install $(2))." >&2; exit 1; }

all:
	@$(call require,$(firstword $(CC)),gcc)
	@$(call require,cmake,cmake)
	@cmake -S . -B $(BUILD) $(CMAKE_FLAGS) --log-level=WARNING
	@cmake --build $(BUILD) --parallel $(JOBS)

run: all
	$(BUILD)/kiln build $(DIGITS)/digits.onnx --shape image=1x8x8:16x8x8:256x8x8 -o $(BUILD)/digits.engine
	$(BUILD)/kiln run $(BUILD)/digits.engine --input image=$(DIGITS)/images.npy
	@echo "The images show: $$(cat $(DIGITS)/labels.txt)"
	$(BUILD)/kiln bench $(BUILD)/digits.engine --input image=$(DIGITS)/images.npy

test: test-programs $(VENV)/test.installed
	$(PYTEST)

test-full: test-programs $(VENV)/full.installed $(BUILD)/optimum
	$(PYTEST) --slow
	$(PYTEST) --double -k cuda
	PYTHONPATH=$(BUILD)/optimum $(VENV)/bin/python -m pytest --slow --disable-plugin-autoload tests/hosts/test_ort_libraries.py

test-programs: all
	@cmake --build $(BUILD) --parallel $(JOBS) --target unit_tests

lint: $(VENV)/lint.installed
	@cmake -S . -B $(BUILD) $(CMAKE_FLAGS) --log-level=WARNING
	@clang-format --dry-run --Werror $(C_FILES)
	$(VENV)/bin/ruff format --check --quiet
	$(VENV)/bin/ruff check --quiet
	$(VENV)/bin/mypy
	$(VENV)/bin/python .ci/check_includes.py
	find src integrations python -name '*.c' | xargs -P $(JOBS) -n 8 clang-tidy --quiet -p $(BUILD)

format: $(VENV)/lint.installed
	@clang-format -i $(C_FILES)
	$(VENV)/bin/ruff format

install: all
	cmake --install $(BUILD) --prefix $(PREFIX)

clean:
	rm -rf $(BUILD)

# It needs an older transformers than the tests, so it lies apart.
$(BUILD)/optimum: $(VENV)/full.installed
	rm -rf $@
	$(VENV)/bin/pip install --quiet --no-deps --target $@ --group optimum

# Installs a dependency group of pyproject.toml.
$(VENV)/%.installed: pyproject.toml
	@test -x $(VENV)/bin/pip || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet 'pip>=25.1'
	$(VENV)/bin/pip install --quiet --group $*
	@touch $@
