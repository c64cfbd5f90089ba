PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
C_FILES := $(wildcard gpupca/backends/cpu/c/*)
INCLUDE = $(shell $(BIN)/python -c "import sysconfig; print(sysconfig.get_path('include'))")

.PHONY: demo test lint package test-lowest bench

demo: $(VENV)/.has-core
	$(BIN)/gpupca demo

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n 2 --dist loadfile -p no:benchmark

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	for source in $(filter %.c,$(C_FILES)); do \
		$(CC) -std=gnu11 -O1 -Wall -Wextra -Wshadow -Werror -isystem $(INCLUDE) -c $$source -o /dev/null || exit 1; \
	done

package: $(VENV)/.has-test
	.ci/check-package $(BIN)/python

# Old releases call things that their own dependencies have since deprecated.
test-lowest:
	PIP_CONSTRAINT=$(CURDIR)/.ci/lowest.txt PYTEST_ADDOPTS="-W ignore::DeprecationWarning" \
		$(MAKE) test VENV=.venv-lowest

# Some machines pin OpenBLAS to an older kernel with these variables.
bench: $(VENV)/.has-bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/pytest -q benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml setup.py $(C_FILES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".$(if $(filter core,$*),,[$*])"
	touch $@
