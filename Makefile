PYTHON ?= python3
BACKEND ?= sqlite
BIN := .venv/bin

.PHONY: setup lint test demo chaos test-containers bench

setup: .venv/ready

# Set-up talks on standard error, because scripts/brokers keeps standard output for URLs.
.venv/ready: pyproject.toml
	@echo "Installing unibus and its test tools into .venv" >&2
	@$(PYTHON) -m venv .venv
	@$(BIN)/python -m pip install --quiet pip==25.3 >&2
	@$(BIN)/python -m pip install --quiet --editable '.[all]' --group dev >&2
	@touch $@

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	-scripts/brokers install rabbitmq kafka nats postgres redis
	$(BIN)/pytest -n 6 --dist loadgroup -ra $(ARGS)

test-containers: setup
	$(BIN)/python scripts/test-containers $(ARGS)

demo: setup
	@$(BIN)/python scripts/demo.py $(BACKEND)

chaos: setup
	PYTHONPATH=scripts:tests $(BIN)/python -m chaos $(ARGS)

# An environment of its own keeps the libraries that unibus is compared with out of .venv.
.venv-bench/ready: pyproject.toml
	@echo "Installing unibus and the benchmark's libraries into .venv-bench" >&2
	@$(PYTHON) -m venv .venv-bench
	@.venv-bench/bin/python -m pip install --quiet pip==25.3 >&2
	@.venv-bench/bin/python -m pip install --quiet --editable '.[rabbitmq,kafka,nats,sqs]' --group bench >&2
	@touch $@

bench: .venv-bench/ready
	@PYTHONPATH=scripts:tests .venv-bench/bin/python -m benchmarks $(ARGS)
