"""The cases, one module for each promise."""

import importlib
import pkgutil

from unibus.driver import Capabilities
from unibus.testing.contract.registry import REGISTERED, Case


def cases(capabilities: Capabilities | None = None) -> list[Case]:
    """The cases that a backend with these capabilities must pass, or every case, by promise."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    chosen = [case for case in REGISTERED if capabilities is None or case.applies(capabilities)]
    return sorted(chosen, key=lambda case: case.promise)
