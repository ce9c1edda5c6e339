"""Dropping duplicates: the `Dedup` setting, and the stores behind it."""

from dataclasses import replace
from datetime import timedelta
from importlib.metadata import EntryPoint

from pydantic import SecretStr

from unibus._stores.dedup.store import Store
from unibus._util import plugins
from unibus._util.text import revealed, suggest, unquoted
from unibus._util.validators import Duration, seconds
from unibus.driver import ConfigError, Unsupported, Url
from unibus.settings import Settings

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
_OWN_DATABASES = ("memory", "sqlite", "postgresql", "postgres")


class Dedup:
    """Makes a group handle each message id once within `window`. Opens nothing.

    Without `store_url` it uses the bus's `store`.
    """

    def __init__(
        self, store_url: str | SecretStr | None = None, window: Duration = timedelta(days=1)
    ) -> None:
        self._url = None if store_url is None else _parsed(revealed(store_url))
        self.window = seconds(window, "The dedup window")

    def __repr__(self) -> str:
        return f"Dedup({self._url and str(self._url)!r}, window={self.window:g})"


def _parsed(text: str) -> Url:
    url = Url.parse(unquoted(text))
    if url.scheme not in _STORES:
        hint = suggest(url.scheme, _STORES)
        raise ConfigError(f'There is no dedup store for "{url.scheme}://".{hint}')
    return url


def _class_of(url: Url) -> type[Store]:
    store: type[Store] = plugins.load(_STORES, url.scheme, "dedup store")
    return store


def store_url(settings: Settings, who: str, dedup: Dedup | None = None) -> Url:
    """Where records are kept. Raises `Unsupported`, about `who`, if that is nowhere."""
    if dedup is not None and dedup._url is not None:
        return dedup._url
    if settings.store:
        return _parsed(settings.store)
    url = Url.parse(settings.urls[0])
    # With several brokers, the records would be left behind with the one that goes.
    if url.scheme not in _OWN_DATABASES or len(settings.urls) > 1:
        raise Unsupported(
            f"{who} needs the setting store, since this bus has no database of its own. Set it, "
            "or UNIBUS_STORE, to a PostgreSQL or Redis URL that all publishers and workers share."
        )
    return replace(url, query={n: v for n, v in url.query.items() if _class_of(url).takes(n)})


def store_at(url: Url) -> Store:
    """A new store, not yet connected."""
    return _class_of(url)(url)
