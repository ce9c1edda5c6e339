PYTHON ?= python3
BACKEND ?= sqlite
BIN := .venv/bin

.PHONY: setup lint check test test-versions test-loops test-hosts demo demo-console chaos test-containers bench bench-postgres docs

# Tests start thousands of processes, and PYTHONDONTWRITEBYTECODE would have each compile unibus.
setup: .venv/ready
	@$(BIN)/python -m compileall -q src adapters scripts tests/support tests/chaos >&2

# Set-up talks on standard error, because scripts/brokers keeps standard output for URLs.
.venv/ready: pyproject.toml
	@echo "Installing unibus and its test tools into .venv" >&2
	@$(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install --quiet pip==25.3 >&2
	@$(BIN)/python -m pip install --quiet --editable '.[all]' --group dev >&2
	@$(BIN)/python -m pip install --quiet --no-deps --group instrumentation >&2
	@touch $@

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint
	$(BIN)/pytest -n 4 --dist worksteal -q --quick $(ARGS)

# What cannot be installed here is named by the tests that need it, and in the summary.
test: lint
	-$(BIN)/python scripts/brokers install rabbitmq kafka nats postgres redis
	-PYTHONPATH=scripts $(BIN)/python -m matrix install
	$(BIN)/pytest -n 6 --dist loadgroup --no-loadscope-reorder -ra --backend-summary $(ARGS)

test-versions: setup
	@PYTHONPATH=scripts $(BIN)/python -m matrix versions $(ARGS)

test-loops: setup
	@PYTHONPATH=scripts $(BIN)/python -m matrix loops $(ARGS)

# In a folder of their own, because a worker uses uvloop wherever it can import it.
.venv/hosts/ready: .venv/ready
	@rm -rf .venv/hosts
	@$(BIN)/python -m pip install --quiet --no-deps --target .venv/hosts --group hosts >&2
	@touch $@

test-hosts: .venv/hosts/ready
	PYTHONPATH=$(CURDIR)/.venv/hosts $(BIN)/pytest -n 3 --dist loadgroup -ra \
		tests/hosts/test_*.py tests/core/test_process.py $(ARGS)

test-containers: setup
	$(BIN)/python scripts/test-containers $(ARGS)

demo: setup
	@$(BIN)/python scripts/demo.py $(BACKEND)

demo-console: setup
	@$(BIN)/python scripts/demo_console.py $(BACKEND) $(or $(ARGS),--open)

chaos: setup
	PYTHONPATH=scripts:tests $(BIN)/python -m chaos $(ARGS)

# An environment of its own keeps the libraries that unibus is compared with out of .venv.
.venv-bench/ready: pyproject.toml
	@echo "Installing unibus and the benchmark's libraries into .venv-bench" >&2
	@$(PYTHON) -m venv .venv-bench
	@.venv-bench/bin/python -m pip install --quiet pip==25.3 >&2
	@.venv-bench/bin/python -m pip install --quiet --editable '.[all]' --group bench >&2
	@touch $@

bench: .venv-bench/ready
	@PYTHONPATH=scripts:tests .venv-bench/bin/python -m benchmarks $(ARGS)

bench-postgres: .venv-bench/ready
	@PYTHONPATH=scripts:tests .venv-bench/bin/python -m benchmarks.postgres $(ARGS)

.venv-docs/ready: pyproject.toml
	@echo "Installing unibus and Sphinx into .venv-docs" >&2
	@$(PYTHON) -m venv .venv-docs
	@.venv-docs/bin/python -m pip install --quiet pip==25.3 >&2
	@.venv-docs/bin/python -m pip install --quiet --editable '.[console,sqlalchemy]' --group docs >&2
	@touch $@

# Always from scratch, since Sphinx does not check the links of a page that has not changed.
docs: .venv-docs/ready
	@rm -rf build/site build/doctrees
	.venv-docs/bin/sphinx-build --quiet --fail-on-warning --conf-dir docs/site \
		--doctree-dir build/doctrees . build/site
	@echo "The manual is at build/site/index.html"
