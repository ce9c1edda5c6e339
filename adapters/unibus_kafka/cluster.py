"""The way to the brokers: one connection for probes, and aiokafka clients made on demand.

aiokafka's clients hide why a connection failed, let the broker create any topic that they ask
about, and cannot delete a group. Those few requests go over a bare connection of aiokafka's.
"""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import create_conn
from aiokafka.errors import GroupIdNotFound, KafkaConnectionError, KafkaError, NonEmptyGroup
from aiokafka.protocol.admin import DeleteGroupsRequest, DescribeGroupsRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.group import LeaveGroupRequest
from aiokafka.protocol.metadata import MetadataRequest

from unibus.driver import AccessDenied, Busy, Disconnected, NotFound, UnibusError, Url
from unibus_kafka.crew import Crew
from unibus_kafka.errors import connect_failure, raise_for, translate, translating
from unibus_kafka.login import Login
from unibus_kafka.progress import Progress
from unibus_kafka.settings import DEFAULT_PORT, KafkaOptions

FETCH_BYTES = 128 * 1024
"""Fetched from one partition at a time, unless a single batch is larger."""

_HOST_TIMEOUT = 4.0
_UNKNOWN_TOPIC = 3


class Cluster:
    """Between `open` and `close`, a request that finds its broker gone moves to another."""

    def __init__(self, url: Url, options: KafkaOptions) -> None:
        self._login = Login(url, options)
        self._seeds = url.addresses(DEFAULT_PORT)
        self._hosts = list(self._seeds)
        self._security: dict[str, Any] = {}
        self._connection: Any = None
        self._connecting = asyncio.Lock()
        self._crew = Crew()
        self._clients: dict[Crew, Callable[[], Any]] = {}
        self._open = False

    async def open(self) -> None:
        self._open = True
        await self.metadata([])

    async def close(self) -> None:
        self._open = False
        if self._connection is not None:
            with self._crew.calling():
                self._connection.close()
        await asyncio.gather(self._crew.cancel(), *map(self.dismiss, list(self._clients)))

    async def metadata(self, topics: Iterable[str]) -> Any:
        return await self._ask(MetadataRequest(list(topics), allow_auto_topic_creation=False))

    async def existing(self, *topics: str) -> dict[str, int]:
        """The number of partitions of each of these topics that exists."""
        counts = {}
        for code, topic, _, partitions in (await self.metadata(topics)).topics:
            if code != _UNKNOWN_TOPIC:
                raise_for(code, f'look up the Kafka topic "{topic}"')
                counts[topic] = len(partitions)
        return counts

    async def require(self, *topics: str) -> dict[str, int]:
        """As `existing`, but all of them must."""
        counts = await self.existing(*topics)
        for topic in topics:
            if topic not in counts:
                raise NotFound(
                    f'The Kafka topic "{topic}" does not exist. `unibus declare` creates what '
                    "unibus needs, except a topic that is bound by name."
                )
        return counts

    async def progress(
        self, group: str, partitions: Sequence[TopicPartition]
    ) -> dict[TopicPartition, Progress]:
        """What a consumer group has committed, for those partitions where it has."""
        async with self.admin(f'read the offsets of the consumer group "{group}"') as admin:
            while True:
                try:
                    found = await admin.list_consumer_group_offsets(group, partitions=partitions)
                except KafkaError as error:
                    if not error.retriable or isinstance(error, KafkaConnectionError):
                        raise
                    await self.metadata([])
                else:
                    # aiokafka returns nothing, not an error, while the coordinator is loading.
                    if len(found) == len(partitions):
                        return {
                            tp: Progress.load(*at) for tp, at in found.items() if at.offset >= 0
                        }
                await asyncio.sleep(0.1)

    async def evict(self, group: str, client: str | None = None) -> None:
        """Remove a consumer group's members, or one client's, without waiting for a timeout."""
        async with self._coordinator(group, f'remove members of "{group}"') as connection:
            await _evict(connection, group, client)

    async def delete_group(self, group: str) -> None:
        doing = f'delete the consumer group "{group}"'
        async with self._coordinator(group, doing) as connection:
            for _ in range(5):
                ((_, code),) = (await connection.send(DeleteGroupsRequest([group]))).results
                if code != NonEmptyGroup.errno:
                    return raise_for(0 if code == GroupIdNotFound.errno else code, doing)
                await _evict(connection, group, None)
        raise Busy(f"Cannot {doing}: its workers keep joining it. Stop them first.")

    def client(self, kind: Callable[..., Any], **settings: Any) -> tuple[Any, Crew]:
        """An aiokafka client that is not started yet. `dismiss` its crew to end it."""
        self._must_be_open()
        crew = Crew()
        defaults = {"client_id": "unibus", "request_timeout_ms": 10_000, "retry_backoff_ms": 50}
        # The host that answered last: aiokafka would wait for a silent one.
        server = _address(*self._hosts[0])
        client = kind(bootstrap_servers=server, **self._security, **(defaults | settings))
        self._clients[crew] = client.close if kind is AIOKafkaAdminClient else client.stop
        return client, crew

    def consumer(self, **settings: Any) -> tuple[Any, Crew]:
        return self.client(
            AIOKafkaConsumer,
            enable_auto_commit=False,
            isolation_level="read_committed",
            max_partition_fetch_bytes=FETCH_BYTES,
            fetch_max_bytes=32 * FETCH_BYTES,
            # A partition that needs more must wait for the fetch that is under way.
            fetch_max_wait_ms=100,
            **settings,
        )

    async def dismiss(self, crew: Crew, patience: float = 0.5) -> None:
        if (stop := self._clients.pop(crew, None)) is not None:
            await crew.dismiss(stop, patience)
        else:
            await crew.cancel()

    @asynccontextmanager
    async def admin(self, doing: str) -> AsyncIterator[Any]:
        """An admin client for one job. A long-lived one would keep picking dead brokers."""
        await self.metadata([])
        client, crew = self.client(AIOKafkaAdminClient)
        try:
            with translating(doing), crew.calling():
                await client.start()
                yield client
        finally:
            await self.dismiss(crew)

    @asynccontextmanager
    async def reader(
        self, doing: str, partitions: Sequence[TopicPartition], group: str | None = None
    ) -> AsyncIterator[Any]:
        """A consumer for one job, paused on partitions that were just seen to exist."""
        consumer, crew = self.consumer(group_id=group, auto_offset_reset="earliest")
        try:
            with translating(doing), crew.calling():
                await consumer.start()
                consumer.assign(list(partitions))
                consumer.pause(*partitions)
                yield consumer
        finally:
            await self.dismiss(crew)

    @asynccontextmanager
    async def _coordinator(self, group: str, doing: str) -> AsyncIterator[Any]:
        found = await self._ask(FindCoordinatorRequest(group, 0))
        raise_for(found.error_code, doing)
        with translating(doing), self._crew.calling():
            connection = await self._connect(found.host, found.port)
            try:
                yield connection
            finally:
                connection.close()

    async def _ask(self, request: Any, *, again: bool = True) -> Any:
        with self._crew.calling():
            connection = await self._connected()
            try:
                return await connection.send(request)
            except (KafkaError, OSError) as error:
                connection.close()
                if connection is self._connection:
                    self._connection = None
                    self._hosts.append(self._hosts.pop(0))
                if not again:
                    raise translate(error, "get an answer from Kafka") from error
        return await self._ask(request, again=False)

    async def _connected(self) -> Any:
        async with self._connecting:
            self._must_be_open()
            if self._connection is not None:
                if self._connection.connected():
                    return self._connection
                self._connection.close()
            self._security = await asyncio.to_thread(self._login.arguments)
            failures: list[UnibusError] = []
            for host in list(self._hosts):
                # Moved first, so that the next call starts elsewhere if this one is cancelled.
                self._hosts.remove(host)
                self._hosts.append(host)
                try:
                    self._connection, brokers = await self._greet(*host)
                except Disconnected as failure:
                    failures.append(failure)
                    continue
                if not self._open:
                    self._connection.close()
                    self._must_be_open()
                self._hosts = list(dict.fromkeys([host, *self._seeds, *brokers]))
                return self._connection
            raise Disconnected(" ".join(map(str, failures)))

    async def _greet(self, host: str, port: int) -> tuple[Any, list[tuple[str, int]]]:
        """Connect, and prove that the broker takes requests."""
        address = _address(host, port)
        try:
            async with asyncio.timeout(_HOST_TIMEOUT):
                # A broker that wants a login, or rejects a token, hangs up at the first request,
                # perhaps after an empty answer. So does one that is dying, but not twice.
                for _ in range(2):
                    connection = await self._connect(host, port)
                    try:
                        answer = await connection.send(MetadataRequest([]))
                    except BaseException as error:
                        connection.close()
                        if not isinstance(error, KafkaConnectionError):
                            raise
                        continue
                    if answer.brokers:
                        return connection, [(name, at) for _, name, at, _ in answer.brokers]
                    connection.close()
        except Exception as error:
            raise connect_failure(error, address, self._login.account) from None
        if self._login.mechanism == "OAUTHBEARER":
            raise AccessDenied(f"Kafka at {address} rejected the OAUTHBEARER token.")
        raise Disconnected(f"Kafka at {address} hangs up at once. It may need a SASL login.")

    async def _connect(self, host: str, port: int) -> Any:
        timeout = int(_HOST_TIMEOUT * 1000)
        return await create_conn(
            host, port, client_id="unibus", request_timeout_ms=timeout, **self._security
        )

    def _must_be_open(self) -> None:
        if not self._open:
            raise Disconnected("The connection to Kafka is closed.")


def partitions_of(counts: dict[str, int]) -> list[TopicPartition]:
    return [TopicPartition(topic, n) for topic, count in counts.items() for n in range(count)]


async def offsets_at(
    consumer: Any, partitions: list[TopicPartition], when: float | None
) -> dict[TopicPartition, int]:
    """Where each partition was at a time, or where it ends now."""
    offsets: dict[TopicPartition, int] = await consumer.end_offsets(partitions)
    if when is not None:
        found = await consumer.offsets_for_times(dict.fromkeys(partitions, max(0, when * 1000)))
        offsets |= {tp: at.offset for tp, at in found.items() if at is not None}
    return offsets


def pattern(topics: Iterable[str]) -> str:
    """A consumer that subscribes by name has the broker create a topic again once it is deleted."""
    return f"(?:{'|'.join(map(re.escape, topics))})$"


async def _evict(connection: Any, group: str, client: str | None) -> None:
    ((code, _, _, _, _, members, *_),) = (
        await connection.send(DescribeGroupsRequest([group]))
    ).groups
    raise_for(0 if code == GroupIdNotFound.errno else code, f'list the members of "{group}"')
    for member, client_id, *_ in members:
        if client in (None, client_id):
            await connection.send(LeaveGroupRequest(group, member))


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
