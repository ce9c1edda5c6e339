PYTHON ?= python3
BACKEND ?= sqlite
BIN := .venv/bin

.PHONY: setup lint test demo chaos test-containers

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
