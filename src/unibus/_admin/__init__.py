"""What an operator can do, for the command line and any other front end. Not a public API.

The operations return plain values and print nothing. Those that take a bus need it open, unless
they say otherwise. docs/cli.md describes what each does.
"""

from unibus._engine.operations import KeyStatus as KeyStatus
from unibus._engine.operations import Operations
from unibus.bus import Bus, engine_of


def operations(bus: Bus) -> Operations:
    """This package's only way to a bus's engine."""
    return Operations(engine_of(bus))
