"""The connection, and the one place where the client's errors become unibus's."""

from __future__ import annotations

import contextlib
import re
from collections.abc import AsyncIterator
from typing import Any

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from unibus.driver import (
    AccessDenied,
    BrokerError,
    Busy,
    Config,
    ConfigError,
    Disconnected,
    NotFound,
    UnibusError,
)
from unibus_redis.names import topic_key


class Server:
    def __init__(self, config: Config) -> None:
        self._url, self._namespace = config.url, config.namespace
        if len(self._url.hosts) > 1 or not re.fullmatch(r"/?[0-9]*", self._url.path):
            raise ConfigError("A Redis URL has one host and a database number: redis://HOST/0.")
        self._client: Redis | None = None

    async def open(self) -> None:
        [(host, port)] = self._url.addresses(6379)
        self._client = self._client or Redis(
            host=host,
            port=port,
            db=int(self._url.path.lstrip("/") or 0),
            username=self._url.username or None,
            password=self._url.password,
            protocol=2,
            # Each idle worker waits on a connection of its own.
            max_connections=10_000,
            socket_connect_timeout=3,
            # Deadlines and trying again are the core's.
            socket_timeout=None,
            retry=Retry(NoBackoff(), 0),
        )
        await self.ping()

    async def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            await _disconnect(client)

    async def ping(self) -> None:
        async with self._using() as client:
            await client.ping()

    async def run(self, script: str, topic: str, group: str, *args: str | bytes | float) -> Any:
        """Run one of `scripts` on a topic, or on one of its groups."""
        async with self._using(topic, group) as client:
            key = topic_key(self._namespace, topic)
            return await client.register_script(script)([key], [group, *args])

    async def wait(self, topic: str, group: str, after: bytes, seconds: float) -> None:
        """Return when a group's queue has an entry behind `after`, or the time is up."""
        async with self._using(topic, group) as client:
            queue = f"{topic_key(self._namespace, topic)}:{group}:queue"
            await client.xread({queue: after}, count=1, block=round(seconds * 1000))

    @contextlib.asynccontextmanager
    async def _using(self, topic: str = "", group: str = "") -> AsyncIterator[Redis]:
        if (client := self._client) is None:
            raise Disconnected(f"The connection to {self._url} is closed.")
        try:
            yield client
        except (exceptions.RedisError, OSError) as error:
            raise self._translate(error, topic, group) from None
        finally:
            if client is not self._client:  # It closed while this call was still connecting.
                await _disconnect(client)

    def _translate(self, error: Exception, topic: str, group: str) -> UnibusError:
        if str(error).startswith("NOGROUP"):
            what = f'group "{group}" on "{topic}"' if group else f'topic "{topic}"'
            return NotFound(f"There is no {what}.")
        text = f"Redis at {self._url}: {error}"
        match error:
            case exceptions.AuthenticationError() | exceptions.NoPermissionError():
                return AccessDenied(text)
            case exceptions.OutOfMemoryError() | exceptions.BusyLoadingError():
                return Busy(text)
            case exceptions.ConnectionError() | exceptions.TimeoutError() | OSError():
                return Disconnected(text)
        return BrokerError(text)


async def _disconnect(client: Redis) -> None:
    with contextlib.suppress(exceptions.RedisError, OSError):
        await client.aclose()
