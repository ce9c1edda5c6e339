"""Dedup entries as Redis keys, which the server expires by itself."""

import contextlib
import math
import re
import ssl
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

from redis import exceptions
from redis.asyncio import BlockingConnectionPool, Redis

from unibus._stores.dedup.store import Change, Record, Store
from unibus.driver import AccessDenied, BrokerError, ConfigError, Disconnected, UnibusError, Url

_FORMAT = "1"
_PREFIX = "unibus:dedup:"
_CONNECTIONS = 16

# The SET also fails where a claim would: on a replica, and when memory is full.
_CHECK = """
redis.call('SET', KEYS[1], ARGV[1], 'NX')
return redis.call('GET', KEYS[1])
"""
# One text comes back, since the client is slow to parse a list.
_WRITE = """
local values = {}
for i, key in ipairs(KEYS) do
    local keep, new = string.match(ARGV[i], '(%d+) (.*)')
    values[i] = new ~= 'done' and redis.call('GET', key) or new
    if values[i] == new then
        if keep == '0' then redis.call('DEL', key) else redis.call('SET', key, new, 'PX', keep) end
    end
end
return table.concat(values, '\\n')
"""
_READ = """
local values = {}
for i, key in ipairs(KEYS) do values[i] = redis.call('GET', key) or '' end
return values
"""
_ADVANCE = """
for i, key in ipairs(KEYS) do
    local old, new = redis.call('GET', key) or '', ARGV[2 * i - 1]
    local keep = math.max(redis.call('PTTL', key), tonumber(ARGV[2 * i]))
    redis.call('SET', key, old > new and old or new, 'PX', string.format('%.0f', keep))
end
"""


class RedisStore(Store):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        if len(url.hosts) > 1 or not re.fullmatch(r"/?[0-9]*/?", url.path):
            raise ConfigError(
                "A Redis URL has one host and a database number, as in redis://localhost:6379/0."
            )
        self._client: Redis | None = None
        self._checked = False

    async def check(self) -> None:
        found = await self._eval(_CHECK, ["format"], _FORMAT)
        if found != _FORMAT:
            raise ConfigError(
                f"{self.url} holds dedup entries of format {found!r}, and this version of unibus "
                f"knows format {_FORMAT}. Upgrade unibus, or use another database."
            )
        self._checked = self._client is not None

    async def write(self, changes: Sequence[Change]) -> Sequence[str | None]:
        values = (
            f"{_milliseconds(keep) if keep else 0} {'done' if token is None else 'held:' + token}"
            for _, token, keep in changes
        )
        found = await self._run(_WRITE, [change.entry for change in changes], *values)
        return [None if v == "done" else v.removeprefix("held:") for v in found.split("\n")]

    async def read(self, entries: Sequence[str]) -> Sequence[str | None]:
        return [value or None for value in await self._run(_READ, list(entries))]

    async def advance(self, records: Sequence[Record]) -> None:
        values = [text for r in records for text in (r.value, _milliseconds(r.keep))]
        await self._run(_ADVANCE, [record.entry for record in records], *values)

    async def close(self) -> None:
        client, self._client, self._checked = self._client, None, False
        if client is not None:
            with contextlib.suppress(exceptions.RedisError, OSError):
                await client.connection_pool.disconnect()

    async def _run(self, script: str, entries: list[str], *values: str) -> Any:
        if not self._checked:
            await self.check()
        return await self._eval(script, entries, *values)

    async def _eval(self, script: str, entries: list[str], *values: str) -> Any:
        client = self._client = self._client or self._new_client()
        keys = [_PREFIX + entry for entry in entries]
        try:
            return await client.eval(script, len(keys), *keys, *values)
        except (exceptions.RedisError, OSError) as error:
            self._checked = False
            if isinstance(error, exceptions.ResponseError):
                # After a failover, only a new connection leads to the new primary.
                with contextlib.suppress(exceptions.RedisError, OSError):
                    await client.connection_pool.disconnect(inuse_connections=False)
            raise self._translate(error) from None
        finally:
            if client is not self._client:  # Closed meanwhile, and this call may have reconnected.
                with contextlib.suppress(exceptions.RedisError, OSError):
                    await client.connection_pool.disconnect()

    def _new_client(self) -> Redis:
        url = self.url
        options: dict[str, Any] = {"username": url.username or None, "password": url.password}
        if url.scheme == "rediss":
            options["ssl_check_hostname"] = True  # Older clients leave it off.
        try:
            # The credentials go separately: the client quotes what it cannot parse.
            pool = BlockingConnectionPool.from_url(
                f"{url}?{urlencode(url.query)}",
                max_connections=_CONNECTIONS,
                decode_responses=True,
                encoding_errors="replace",
                **options,
            )
            # This opens nothing, but refuses unknown options.
            pool.make_connection()  # type: ignore[no-untyped-call]
        except (TypeError, ValueError, exceptions.RedisError) as error:
            raise ConfigError(f"The URL of the dedup store {url}: {error}") from None
        return Redis(connection_pool=pool)

    def _translate(self, error: Exception) -> UnibusError:
        cause = str(error)
        # A server that does not know a command, such as HELLO, quotes its arguments.
        for secret in (self.url.password, self.url.query.get("password")):
            cause = cause.replace(secret, "***") if secret else cause
        text = f"Redis at {self.url}: {cause}"
        if isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError):
            user = self.url.username or "default"
            return AccessDenied(f'Redis at {self.url} refused the user "{user}": {cause}')
        if isinstance(error.__context__, ssl.SSLCertVerificationError) or "ACL failure" in cause:
            return AccessDenied(text)
        if "DB index is out of range" in cause:
            return ConfigError(text)
        if isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError | OSError):
            return Disconnected(text)
        return BrokerError(text)


def _milliseconds(seconds: float) -> str:
    return str(max(1, math.ceil(seconds * 1000)))
