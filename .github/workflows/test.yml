name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # The wheel, outside the checkout, against the official images.
  contract:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
        broker: [rabbitmq, kafka, nats, sqs, postgres]
    env:
      BROKER: ${{ matrix.broker }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Build and install the wheel
        run: |
          python -m pip wheel --no-deps --wheel-dir "$RUNNER_TEMP" .
          python -m pip install "$(echo "$RUNNER_TEMP"/unibus-*.whl)[$BROKER,testing]"
      - name: Check the promises
        working-directory: ${{ runner.temp }}
        run: unibus contract --container "$BROKER"

  # These jobs have not been run yet.
  lowest:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-versions ARGS=lowest

  systems:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        system: [windows-2025, macos-15]
        url: ["memory://", "sqlite:///contract.db"]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install .
      - name: Check the promises
        working-directory: ${{ runner.temp }}
        run: unibus contract "${{ matrix.url }}"

  # The oldest and the newest supported version of each broker.
  versions:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        include:
          - { broker: rabbitmq, image: "rabbitmq:3.13" }
          - { broker: rabbitmq, image: "rabbitmq:4.3" }
          - { broker: kafka, image: "apache/kafka:3.9.1" }
          - { broker: kafka, image: "apache/kafka:4.4.0" }
          - { broker: nats, image: "nats:2.12.0" }
          - { broker: nats, image: "nats:2.15.3" }
    env:
      BROKER: ${{ matrix.broker }}
      IMAGE: ${{ matrix.image }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install ".[$BROKER,testing]"
      - name: Check the promises
        working-directory: ${{ runner.temp }}
        run: unibus contract --container "$BROKER" --image "$IMAGE"

  # Every case under the eager task factory, and with Sentry's asyncio integration.
  loops:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make test-loops

  # Fails on a broken link or anchor.
  docs:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make docs

  # Shared brokers are the official images. Those that a test configures or harms are processes.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13", "3.14"]
    env:
      UNIBUS_TEST_SOURCE: container
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0  # tests/release runs the released commit.
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make test
