"""Dropping duplicates: the `Dedup` setting, and the stores behind it."""

from __future__ import annotations

from datetime import timedelta
from importlib.metadata import EntryPoint

from pydantic import SecretStr

from unibus._stores.dedup.store import Store
from unibus._util import plugins
from unibus._util.text import revealed, suggest, unquoted
from unibus._util.validators import Duration, seconds
from unibus.driver import Url
from unibus.errors import ConfigError

_STORES = {
    scheme: EntryPoint(scheme, f"{__name__}.{target}", "unibus.dedup_stores")
    for scheme, target in {
        "memory": "memory:MemoryStore",
        "sqlite": "sqlite:SqliteStore",
        "postgresql": "postgres:PostgresStore [postgres]",
        "postgres": "postgres:PostgresStore [postgres]",
        "redis": "redis:RedisStore [redis]",
        "rediss": "redis:RedisStore [redis]",
    }.items()
}


class Dedup:
    """Makes a group handle each message id once within `window`. Opens nothing."""

    def __init__(self, store_url: str | SecretStr, window: Duration = timedelta(days=1)) -> None:
        self._text = unquoted(revealed(store_url))
        self._url = Url.parse(self._text)
        self.window = seconds(window, "The dedup window")
        if self._url.scheme not in _STORES:
            raise ConfigError(
                f'There is no dedup store for "{self._url.scheme}://".'
                f"{suggest(self._url.scheme, _STORES)}"
            )

    def __repr__(self) -> str:
        return f"Dedup({str(self._url)!r}, window={self.window:g})"


def store_of(dedup: Dedup) -> Store:
    """A new store for a setting, not yet connected."""
    store: type[Store] = plugins.load(_STORES, dedup._url.scheme, "dedup store")
    return store(dedup._url, dedup._text)
