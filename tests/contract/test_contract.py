"""The contract suite on every backend. A case that does not apply to one is left out."""

import importlib
import os

import pytest

from unibus.testing import contract

BACKENDS = ("memory", "sqlite", "rabbitmq", "kafka", "nats", "sqs", "postgres")
PATIENCE = float(os.environ.get("UNIBUS_TEST_PATIENCE", 75))


def pairs():
    for name in BACKENDS:
        capabilities = importlib.import_module(f"unibus_{name}").ADAPTER.capabilities
        for number, case in enumerate(contract.cases(capabilities)):
            # SQS counts in whole seconds, so its cases mostly wait. Three processes share them.
            group = f"sqs-{number % 3}" if name == "sqs" else name
            marks = [pytest.mark.xdist_group(group)]
            # Memory runs the same cases sooner, apart from those that outlast leases.
            if name == "sqlite" or "lease" in case.name:
                marks.append(pytest.mark.slow)
            yield pytest.param(case, name, id=f"{case.id}-{name}", marks=marks)


@pytest.fixture
def backend(name):
    return name


@pytest.fixture
def chosen_url(request):
    # Asked for late, because conftest multiplies a test that names `url` by all the backends.
    return request.getfixturevalue("url")


@pytest.mark.timeout(400)  # A case has its own deadline, and cleans up after it.
@pytest.mark.parametrize(("case", "name"), list(pairs()))
async def test_contract(case, name, chosen_url):
    lacked = await case.run(chosen_url, patience=PATIENCE)
    chosen = {f"UNIBUS_TEST_{name.upper()}_{what}" for what in ("URL", "VERSION", "IMAGE")}
    assert lacked is None or chosen & os.environ.keys(), f"The default server falls short: {lacked}"
