"""The namespace's shared state: two streams of changes, which each process follows.

A stream cannot be compacted. So heartbeats have one that forgets, and the other grows only when a
group is listed, paused, resumed or deleted.
"""

import asyncio
import json
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from aiormq import Channel
from aiormq.abc import DeliveredMessage

from unibus.driver import Busy, Config, Resource, SharedState, Unsupported, gather_all, wait_for
from unibus_rabbitmq.client.connection import AmqpConnection
from unibus_rabbitmq.client.errors import translating
from unibus_rabbitmq.layout import state_streams
from unibus_rabbitmq.streams import OFFSET, PREFETCH, SILENCE, append_json
from unibus_rabbitmq.topology import Topology

_RECENT_BEATS = 512
"""How many a new reader begins with. It learns of any other worker at its next."""


class RabbitState(SharedState):
    def __init__(self, config: Config, topology: Topology) -> None:
        self._topology = topology
        self._streams = state_streams(config)
        self._followers: dict[str, _Follower] = {}

    def plan(self) -> Sequence[Resource]:
        return self._streams

    def _require_streams(self) -> None:
        if not self._streams:
            raise Unsupported("It is kept in two streams, and the option streams is false.")

    async def declare(self) -> None:
        self._require_streams()
        for stream in self._streams:
            await self._topology.create(stream)
            await append_json(self._topology.publishing, stream.name, "{}")

    async def delete(self) -> None:
        # RabbitMQ may confirm a deletion before it cancels the consumers.
        for follower in self._followers.values():
            follower.stop()
        await self._topology.control.delete(*(stream.name for stream in self._streams))

    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        self._require_streams()
        topology, (lasting, heartbeats) = self._topology, self._streams

        async def one(stream: str, recent: int | None) -> Mapping[str, str]:
            own = {k: v for k, v in changes.items() if k.startswith(self.HEARTBEAT) == bool(recent)}
            if recent and not self.whole:
                if follower := self._followers.pop(stream, None):
                    follower.stop()
                if own:
                    record = json.dumps({"id": "", "changes": own})
                    await append_json(topology.publishing, stream, record)
                return {}
            # A cancelled consumer is not told why. The next one finds out if the stream is gone.
            for _ in range(2):
                follower = self._followers.get(stream)
                if follower is None or not follower.following:
                    follower = _Follower(topology.control, stream)
                    await follower.start(recent)
                    self._followers[stream] = follower
                if own:
                    await follower.write(topology.publishing, own)
                await follower.catch_up()
                if follower.following:
                    return follower.entries
            raise Busy(f'RabbitMQ has stopped delivering the stream "{stream}".')

        parts = await gather_all([one(lasting.name, None), one(heartbeats.name, _RECENT_BEATS)])
        return {key: text for part in parts for key, text in part.items()}


class _Follower:
    """A consumer of one stream, and the entries that its records add up to."""

    def __init__(self, connection: AmqpConnection, stream: str) -> None:
        self.entries: dict[str, str] = {}
        self._connection = connection
        self._stream = stream
        self._channel: Channel | None = None
        self._tag = ""
        self._offset = -1
        self._awaited: str | None = None
        self._arrived = asyncio.Event()

    @property
    def following(self) -> bool:
        """False once the connection is lost, or the broker has cancelled the consumer."""
        channel = self._channel
        if channel and self._connection.alive and not channel.is_closed:
            if self._tag in channel.consumers:
                return True
            self.stop()
        return False

    async def start(self, recent: int | None) -> None:
        """Read the whole stream, or so many of its last records. Writes nothing."""
        try:
            # Nothing says where a stream ends, but its last chunk can be asked for.
            await self._consume("last")
            if await wait_for(self._arrived, SILENCE):
                last = self._offset
                await self._consume(max(0, last - recent) if recent else "first")
                await self._until(lambda: self._offset >= last)
            else:
                await self._consume("first")
        except BaseException:
            self.stop()
            raise

    async def write(self, publishing: AmqpConnection, changes: Mapping[str, str | None]) -> None:
        """Return once the record has come back, after all that came before it."""
        self._awaited = uuid.uuid4().hex
        record = json.dumps({"id": self._awaited, "changes": changes})
        await append_json(publishing, self._stream, record)
        await self._until(lambda: self._awaited is None)

    async def catch_up(self) -> None:
        """A round trip on its channel lets in what the broker has sent, such as a chunk's rest."""
        assert self._channel is not None
        before = None
        while before is None or self._offset - before >= PREFETCH // 2:
            before = self._offset
            with translating(self._connection.peer):
                await self._channel.basic_qos(prefetch_count=PREFETCH)

    async def _consume(self, offset: int | str) -> None:
        self.stop()
        self.entries, self._offset = {}, -1
        self._arrived.clear()
        channel = self._channel = await self._connection.channel()
        with translating(self._connection.peer):
            await channel.basic_qos(prefetch_count=PREFETCH)
            started = await channel.basic_consume(
                self._stream, self._on_record, arguments={OFFSET: offset}
            )
        self._tag = started.consumer_tag or ""

    async def _until(self, done: Callable[[], bool]) -> None:
        while not done():
            self._arrived.clear()
            if not await wait_for(self._arrived, SILENCE):
                self.stop()
                raise Busy(f'RabbitMQ did not deliver the whole of the stream "{self._stream}".')

    async def _on_record(self, message: DeliveredMessage) -> None:
        if message.channel is not self._channel:
            return
        offset = (message.header.properties.headers or {}).get(OFFSET)
        self._offset = offset if isinstance(offset, int) else self._offset
        with suppress(ValueError, KeyError, TypeError, AttributeError):  # Not one of ours.
            record = json.loads(message.body)
            for key, text in record["changes"].items():
                if isinstance(text, str):
                    self.entries[key] = text
                else:
                    self.entries.pop(key, None)
            if record["id"] == self._awaited:
                self._awaited = None
        self._arrived.set()
        with suppress(Exception):  # The channel has closed, which `following` tells.
            await message.channel.basic_ack(message.delivery_tag or 0, wait=False)

    def stop(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            self._connection.discard(channel)
