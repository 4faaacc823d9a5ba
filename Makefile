PYTHON ?= python3
BIN := .venv/bin
INSTALLER ?= $(BIN)/python -m pip
# Modules are compiled when they are first imported, and the tests start many processes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-all test-install test-address test-thread lint pytest bench

demo: .venv/.package
	@run=runs/demo-$$(date +%Y%m%d-%H%M%S) && \
	$(BIN)/fulltilt train ppo CartPole-v1 --steps 100000 --out $$run && \
	$(BIN)/fulltilt eval $$run --episodes 100 && \
	$(BIN)/fulltilt plot $$run

install: .venv/.development

test: install
	$(MAKE) --jobs 2 --output-sync lint pytest

test-all:
	PYTEST_ADDOPTS=--all $(MAKE) test

test-install: | $(BIN)/python
	$(BIN)/python tests/installing.py $(PYTHONS)

# The kernels under GCC's sanitisers. Python and XLA are not built for those, so they are not judged.
test-address: RUNTIME := asan
test-thread: RUNTIME := tsan
test-address test-thread: test-%: install
	CXX='env -u LD_PRELOAD g++' FULLTILT_CXXFLAGS='-g -fsanitize=$*' \
	LD_PRELOAD="$$(g++ -print-file-name=lib$(RUNTIME).so) $$(g++ -print-file-name=libstdc++.so)" \
	ASAN_OPTIONS=detect_leaks=0 TSAN_OPTIONS='halt_on_error=1 ignore_noninstrumented_modules=1' \
	$(BIN)/python -m pytest --capture=no tests/kernels/test_values.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: install
	$(BIN)/pytest -n 2 --dist worksteal

bench: install
	$(BIN)/python benchmarks/speed.py

# scaling, loading, learning, medium, estimates, atari, actors, control_variates, planning,
# generalisation, doctor, placement, sharing or precision
bench-%: install
	$(BIN)/python benchmarks/$*.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.package: pyproject.toml | $(BIN)/python
	$(INSTALLER) install --quiet --editable .
	@touch $@

.venv/.development: pyproject.toml | $(BIN)/python
	$(INSTALLER) install --quiet --no-compile --editable '.[dev,atari,minari,mujoco,onnx,ray,render]'
	@touch $@ .venv/.package
