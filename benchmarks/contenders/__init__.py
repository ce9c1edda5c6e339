"""The libraries that are compared. A trial imports only the one that it runs."""

import importlib

from benchmarks.contenders.base import Contender

LABELS = {
    "unibus": "unibus",
    "plain": "Plain client",
    "tuned": "FastStream, tuned",
    "faststream": "FastStream",
    "kombu": "kombu",
}


def load(name: str, broker: str) -> type[Contender]:
    if name == "unibus":
        module, attribute = "with_unibus", "Unibus"
    elif name in ("faststream", "tuned"):
        module, attribute = f"faststream_{broker}", "Tuned" if name == "tuned" else "Default"
    elif name == "kombu":
        module, attribute = "with_kombu", "Kombu"
    else:
        module, attribute = f"plain_{broker}", "Plain"
    return getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
