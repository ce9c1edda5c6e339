"""Real brokers as local processes, for tests, examples and benchmarks.

See docs/test-brokers.md.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from .broker import Advertise, Broker, Config, Node
from .install import Unavailable
from .kafka import Kafka
from .nats import Nats
from .postgres import Postgres
from .proxy import Proxy
from .rabbitmq import RabbitMQ
from .redis import Redis
from .sqs import AWS_ENV, Moto

__all__ = ["AWS_ENV", "KINDS", "Broker", "Node", "Proxy", "Unavailable", "provide", "start"]

KINDS: dict[str, type[Broker]] = {
    kind.name: kind for kind in (RabbitMQ, Kafka, Nats, Moto, Postgres, Redis)
}


def start(
    name: str,
    *,
    nodes: int = 1,
    config: Config | None = None,
    advertise: Advertise | None = None,
) -> Broker:
    """Start a fresh broker and return once it answers in its own protocol.

    `config` returns extra lines of a node's configuration file, which win over
    ours. `advertise` returns the port that a Kafka or NATS node tells clients
    to use. Each is called once per node. Raises Unavailable if the broker
    cannot be installed or does not come up.
    """
    if name not in KINDS:
        raise ValueError(f"unknown broker {name!r}; choose from {', '.join(KINDS)}")
    return KINDS[name](nodes=nodes, config=config, advertise=advertise)


@contextmanager
def provide(name: str) -> Iterator[str]:
    """Yield the URL in UNIBUS_TEST_<NAME>_URL, or else that of a temporary local broker."""
    if url := os.environ.get(f"UNIBUS_TEST_{name.upper()}_URL"):
        yield url
        return
    with start(name) as broker:
        yield broker.url
