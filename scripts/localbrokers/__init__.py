"""Real brokers as local processes, for tests, examples and benchmarks.

See docs/test-brokers.md.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from .broker import Advertise, Broker, Config, Node
from .emulators import ElasticMQ, LocalStack
from .install import Unavailable
from .kafka import Kafka
from .nats import Nats
from .pgbouncer import PgBouncer
from .postgres import Postgres
from .proxy import Proxy
from .rabbitmq import RabbitMQ
from .redis import Redis
from .sqs import AWS_ENV, Moto

__all__ = ["AWS_ENV", "KINDS", "Broker", "Node", "Proxy", "Unavailable", "provide", "start"]

KINDS: dict[str, type[Broker]] = {
    kind.name: kind
    for kind in (RabbitMQ, Kafka, Nats, Moto, Postgres, PgBouncer, Redis, LocalStack, ElasticMQ)
}


def start(
    name: str,
    *,
    version: str | None = None,
    nodes: int = 1,
    config: Config | None = None,
    advertise: Advertise | None = None,
) -> Broker:
    """Start a fresh broker and return once it answers in its own protocol.

    `version` defaults to UNIBUS_TEST_<NAME>_VERSION, and then to the pinned one.
    `config` returns extra lines of a node's configuration file, which win over
    ours. `advertise` returns the port that a Kafka or NATS node tells clients
    to use. Each is called once per node. Raises Unavailable if the broker
    cannot be installed or does not come up.
    """
    if name not in KINDS:
        raise ValueError(f"unknown broker {name!r}; choose from {', '.join(KINDS)}")
    return KINDS[name](version=version, nodes=nodes, config=config, advertise=advertise)


@contextmanager
def provide(name: str) -> Iterator[str]:
    """Yield the URL in UNIBUS_TEST_<NAME>_URL, or else that of a temporary broker.

    That is a container if an engine answers, and a local process otherwise.
    UNIBUS_TEST_SOURCE=container or =local insists on one of the two, and
    UNIBUS_TEST_<NAME>_VERSION on a local process of that version.
    """
    with ExitStack() as stack:
        yield (
            os.environ.get(f"UNIBUS_TEST_{name.upper()}_URL")
            or _container(name, stack)
            or stack.enter_context(start(name)).url
        )


def _container(name: str, stack: ExitStack) -> str | None:
    source = os.environ.get("UNIBUS_TEST_SOURCE", "")
    if source not in ("", "container", "local"):
        raise ValueError(f"UNIBUS_TEST_SOURCE must be container or local, not {source!r}")
    if source == "local" or os.environ.get(f"UNIBUS_TEST_{name.upper()}_VERSION"):
        return None
    # Imported late, because scripts/brokers runs on a Python without unibus.
    from unibus.testing import containers

    if name not in containers.IMAGES:
        return None
    try:
        return stack.enter_context(containers.start(name)).url
    except containers.ContainerError as error:
        if source == "container":
            raise Unavailable(f"{name}: {error}") from error
        if not isinstance(error, containers.NoEngine):
            print(f"{name}: using a local process. {error}", file=sys.stderr)
        return None
