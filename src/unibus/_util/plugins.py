"""Finding what serves a URL's scheme: an adapter, a blob store or a dedup store."""

import functools
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from unibus._util.text import suggest
from unibus.errors import ConfigError


@functools.cache
def registered(group: str) -> dict[str, EntryPoint]:
    """The entry points of a group, by the scheme that each serves."""
    return {entry.name: entry for entry in entry_points(group=group)}


def load(entries: Mapping[str, EntryPoint], scheme: str, kind: str) -> Any:
    """Import what serves a scheme. An entry point's extras are those that have its client."""
    if scheme not in entries:
        raise ConfigError(f'No {kind} has the URL scheme "{scheme}".{suggest(scheme, entries)}')
    entry = entries[scheme]
    try:
        return entry.load()
    except ImportError as error:
        hint = f' Install the extra "unibus[{",".join(entry.extras)}]".' if entry.extras else ""
        raise ConfigError(f"The {scheme} {kind} needs a library ({error}).{hint}") from None
