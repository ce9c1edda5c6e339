"""The way to the brokers: one connection for probes, and aiokafka clients made on demand.

aiokafka's clients hide why a connection failed, and cannot say that a topic is missing without
listing all of them. Those requests go over a bare connection of aiokafka's.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from typing import Any, NamedTuple

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import create_conn
from aiokafka.errors import KafkaConnectionError, KafkaError
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.metadata import MetadataRequest

from unibus.driver import AccessDenied, Disconnected, NotFound, Url, first_reachable, host_port
from unibus.driver.tasks import gather_all, uninterrupted
from unibus_kafka.client.identity import Found, LookUp, counts_of, topics_in
from unibus_kafka.client.login import Login
from unibus_kafka.client.subclasses import Consumer, correct
from unibus_kafka.client.tasks import ClientTasks, install_hooks
from unibus_kafka.errors import connect_failure, raise_for, translate, translating
from unibus_kafka.settings import DEFAULT_PORT, FETCH_BYTES, FETCH_WAIT, KafkaOptions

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
        self._client_tasks = ClientTasks()
        self._clients: dict[ClientTasks, Callable[[], Any]] = {}
        self._open = False

    async def open(self) -> None:
        install_hooks()
        if not self._open:
            self._client_tasks = ClientTasks()
        self._open = True
        await self.metadata([])

    async def close(self) -> None:
        self._open = False
        await gather_all([self._client_tasks.stop(), *map(self.stop, list(self._clients))])

    async def metadata(self, topics: Iterable[str]) -> Any:
        return await self._ask(MetadataRequest(list(topics), allow_auto_topic_creation=False))

    async def look_up(self, *topics: str, required: bool = False) -> dict[str, Found]:
        """Those of these topics that exist."""
        found = {}
        for code, topic, facts in topics_in(await self._ask(LookUp(list(topics)))):
            if code != _UNKNOWN_TOPIC:
                raise_for(code, f'look up the Kafka topic "{topic}"')
                found[topic] = facts
        for topic in topics if required else ():
            if topic not in found:
                raise NotFound(
                    f'The Kafka topic "{topic}" does not exist. `unibus declare` creates what '
                    "unibus needs, except a topic that is bound by name."
                )
        return found

    async def existing(self, *topics: str) -> dict[str, int]:
        """The number of partitions of each of these topics that exists."""
        return counts_of(await self.look_up(*topics))

    async def replicas(self, *topics: str) -> dict[str, int]:
        """The fewest replicas of any partition, for each of these topics that exists."""
        return {
            topic: min(len(replicas) for _, _, _, replicas, *_ in partitions)
            for _, topic, _, partitions in (await self.metadata(topics)).topics
            if partitions
        }

    async def require(self, *topics: str) -> dict[str, int]:
        """As `existing`, but all of them must."""
        return counts_of(await self.look_up(*topics, required=True))

    def client(self, kind: Callable[..., Any], **settings: Any) -> tuple[Any, ClientTasks]:
        """An aiokafka client that is not started yet. `stop` its tasks to end it."""
        self._must_be_open()
        tasks = ClientTasks()
        defaults = {"client_id": "unibus", "request_timeout_ms": 10_000, "retry_backoff_ms": 50}
        server = host_port(*self._hosts[0])
        client = kind(bootstrap_servers=server, **self._security, **(defaults | settings))
        correct(client, tasks, lambda: self.metadata([]))
        self._clients[tasks] = client.close if kind is AIOKafkaAdminClient else client.stop
        return client, tasks

    def consumer(
        self, topics: Iterable[str] | None, fetch_bytes: int = FETCH_BYTES, **settings: Any
    ) -> tuple[Any, ClientTasks]:
        """It reads the metadata of `topics`, or with None of the whole cluster."""
        consumer, tasks = self.client(
            Consumer,
            enable_auto_commit=False,
            isolation_level="read_committed",
            max_partition_fetch_bytes=fetch_bytes,
            fetch_max_bytes=32 * fetch_bytes,
            fetch_max_wait_ms=round(FETCH_WAIT * 1000),
            **settings,
        )
        tasks.topics = None if topics is None else list(topics)
        return consumer, tasks

    async def stop(self, tasks: ClientTasks, patience: float = 0.5) -> None:
        """End a client. Safe to repeat."""
        try:
            await uninterrupted(tasks.stop(self._clients.get(tasks), patience))
        finally:
            self._clients.pop(tasks, None)

    @asynccontextmanager
    async def admin(self, doing: str) -> AsyncIterator[Any]:
        """An admin client for one job. A long-lived one would keep picking dead brokers."""
        await self.metadata([])
        client, tasks = self.client(AIOKafkaAdminClient)
        tasks.topics = []
        try:
            with translating(doing), tasks.calling():
                await client.start()
                yield client
        finally:
            await self.stop(tasks)

    @asynccontextmanager
    async def reader(
        self, doing: str, partitions: Sequence[TopicPartition], group: str | None = None
    ) -> AsyncIterator[Any]:
        """A consumer for one job, paused on partitions that were just seen to exist."""
        topics = {tp.topic for tp in partitions}
        consumer, tasks = self.consumer(topics, group_id=group, auto_offset_reset="earliest")
        try:
            with translating(doing), tasks.calling():
                await consumer.start()
                consumer.assign(list(partitions))
                consumer.pause(*partitions)
                yield consumer
        finally:
            await self.stop(tasks)

    @asynccontextmanager
    async def coordinator(self, group: str, doing: str) -> AsyncIterator[Any]:
        """A bare connection to the broker that manages a consumer group."""
        found = await self._ask(FindCoordinatorRequest(group, 0))
        raise_for(found.error_code, doing)
        with translating(doing), self._client_tasks.calling():
            connection = await self._connect(found.host, found.port)
            with closing(connection):
                yield connection

    async def _ask(self, request: Any, *, again: bool = True) -> Any:
        with self._client_tasks.calling():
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
            connection, brokers = await first_reachable(self._hosts, self._greet)
            self._connection = connection
            self._hosts = list(dict.fromkeys([self._hosts[0], *self._seeds, *brokers]))
            return connection

    async def _greet(self, server: tuple[str, int]) -> tuple[Any, list[tuple[str, int]]]:
        """Connect, and prove that the broker takes requests."""
        address = host_port(*server)
        try:
            async with asyncio.timeout(_HOST_TIMEOUT):
                # A broker that wants a login, or rejects a token, hangs up at the first request,
                # perhaps after an empty answer. So does one that is dying, but not twice.
                for _ in range(2):
                    connection = await self._connect(*server)
                    with suppress(KafkaConnectionError), ExitStack() as unproven:
                        unproven.callback(connection.close)
                        if brokers := (await connection.send(MetadataRequest([]))).brokers:
                            unproven.pop_all()
                            return connection, [(name, at) for _, name, at, _ in brokers]
        except Exception as error:
            raise connect_failure(error, address, self._login.account) from None
        if self._login.mechanism == "OAUTHBEARER":
            raise AccessDenied(f"Kafka at {address} rejected the OAUTHBEARER token.")
        raise Disconnected(f"Kafka at {address} hangs up at once. It may need a SASL login.")

    async def _connect(self, host: str, port: int) -> Any:
        timeout = int(_HOST_TIMEOUT * 1000)
        settings = {"client_id": "unibus", "request_timeout_ms": timeout, **self._security}
        tasks = self._client_tasks
        tasks.adopt(connection := await create_conn(host, port, **settings))
        return connection

    def _must_be_open(self) -> None:
        if not self._open:
            raise Disconnected("The connection to Kafka is closed.")


class Layout(NamedTuple):
    """A topic's partitions, as a producer last heard of them."""

    partitions: int
    available: Sequence[int]
    """Those that have a leader, or else all."""


class Producer:
    """One producer id. A failed batch leaves a gap in its sequence numbers, which ends it.

    aiokafka's `partitions_for` does not say which partitions have a leader, and cannot be made to
    look again. So this reads and writes the client's own copy of the metadata.
    """

    def __init__(self, cluster: Cluster, compression: str | None) -> None:
        self.client, self.tasks = cluster.client(
            AIOKafkaProducer,
            enable_idempotence=True,
            acks="all",
            compression_type=compression,
            max_batch_size=FETCH_BYTES,
            request_timeout_ms=5000,
        )
        self.sends = 0
        self.ended = False
        self._metadata = self.client.client.cluster
        self._layouts: dict[str, Layout] = {}
        self._metadata.add_listener(lambda _: self._layouts.clear())

    def layout(self, topic: str) -> Layout | None:
        """None if the client does not know the topic."""
        if topic not in self._layouts:
            if not (count := len(self._metadata.partitions_for_topic(topic) or ())):
                return None
            available = sorted(self._metadata.available_partitions_for_topic(topic))
            self._layouts[topic] = Layout(count, available or range(count))
        return self._layouts[topic]

    def learn(self, metadata: Any) -> None:
        """Replace what the client knows with an answer of `Cluster.metadata`."""
        with self.tasks.calling():
            self._metadata.update_metadata(metadata)
