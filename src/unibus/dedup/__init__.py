"""Dropping duplicates: the `Dedup` setting, and the stores behind it."""

from __future__ import annotations

import importlib
from datetime import timedelta

from unibus.dedup.store import Store
from unibus.driver import Url
from unibus.errors import ConfigError
from unibus.values import Duration, seconds, suggest, unquoted

__all__ = ["Dedup"]

# scheme: (module, class, the extra that has its client)
_STORES = {
    "memory": ("memory", "MemoryStore", None),
    "sqlite": ("sqlite", "SqliteStore", None),
    "postgresql": ("postgres", "PostgresStore", "postgres"),
    "postgres": ("postgres", "PostgresStore", "postgres"),
    "redis": ("redis", "RedisStore", "redis"),
    "rediss": ("redis", "RedisStore", "redis"),
}


class Dedup:
    """Makes a group handle each message id once within `window`. Opens nothing."""

    def __init__(self, store_url: str, window: Duration = timedelta(days=1)) -> None:
        self._text = unquoted(store_url)
        self._url = Url.parse(self._text)
        self.window = seconds(window, "The dedup window")
        if self._url.scheme not in _STORES:
            raise ConfigError(
                f'There is no dedup store for "{self._url.scheme}://".'
                f"{suggest(self._url.scheme, _STORES)}"
            )

    def __repr__(self) -> str:
        return f"Dedup({str(self._url)!r}, window={self.window:g})"

    def _store(self) -> Store:
        module, name, extra = _STORES[self._url.scheme]
        try:
            store: type[Store] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
        except ImportError as error:
            raise ConfigError(
                f"The {self._url.scheme} dedup store needs a client library ({error}). "
                f'Install the extra "unibus[{extra}]".'
            ) from None
        return store(self._url, self._text)
