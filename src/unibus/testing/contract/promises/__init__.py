"""The cases. Each public coroutine function of a module pNN is one, of the promise NN."""

import importlib
import inspect
import pkgutil

from unibus.driver import Capabilities
from unibus.testing.contract.registry import REGISTERED, Case, case


def cases(capabilities: Capabilities | None = None) -> list[Case]:
    """The cases that a backend with these capabilities must pass, or every case, by promise."""
    for entry in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f"{__name__}.{entry.name}")
        for name, body in inspect.getmembers(module, inspect.iscoroutinefunction):
            if body.__module__ == module.__name__ and name[0] != "_" and name not in REGISTERED:
                case()(body)
    chosen = [c for c in REGISTERED.values() if capabilities is None or c.applies(capabilities)]
    return sorted(chosen, key=lambda case: case.id)
