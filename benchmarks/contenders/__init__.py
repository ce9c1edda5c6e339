"""The libraries that are compared. A trial imports only the one that it runs."""

import importlib

from benchmarks.contenders.base import Contender

LABELS = {
    "unibus": "unibus",
    "plain": "Plain client",
    "tuned": "FastStream, tuned",
    "faststream": "FastStream",
    "kombu": "kombu",
    "repid": "Repid, unconfirmed publishes",
    "confluent": "confluent-kafka",
}

ONLY_ON = {"kombu": "rabbitmq", "repid": "rabbitmq", "confluent": "kafka"}


def load(name: str, broker: str) -> type[Contender]:
    if name in ("faststream", "tuned"):
        module, attribute = f"faststream_{broker}", "Tuned" if name == "tuned" else "Default"
    elif name == "plain":
        module, attribute = f"plain_{broker}", "Plain"
    else:
        module, attribute = f"with_{name}", name.capitalize()
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
