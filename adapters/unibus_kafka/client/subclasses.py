"""Corrections to the parts of unibus's clients. aiokafka takes no class, so each part is recast."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from aiokafka import AIOKafkaConsumer
from aiokafka.client import AIOKafkaClient
from aiokafka.conn import AIOKafkaConnection
from aiokafka.consumer.fetcher import Fetcher, PartitionRecords
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.errors import KafkaConnectionError, KafkaError
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import _MemoryRecordsPy

from unibus_kafka.client.tasks import ClientTasks
from unibus_kafka.errors import INVALID_RECORD, InvalidRecordError
from unibus_kafka.wire import Escaped


def correct(client: Any, tasks: ClientTasks, brokers: Callable[[], Awaitable[Any]]) -> None:
    """Call it on a new producer, consumer or admin client. `brokers` gets their metadata."""
    (inner,) = (part for part in vars(client).values() if isinstance(part, AIOKafkaClient))
    inner.__class__, inner.tasks, inner.ask_for_brokers = _Client, tasks, brokers


class Consumer(AIOKafkaConsumer):  # type: ignore[misc]
    def __setattr__(self, name: str, part: object) -> None:
        # These are made, and begin to work, within `start`.
        if subclass := {Fetcher: _Fetcher, GroupCoordinator: _Coordinator}.get(type(part)):
            part.__class__ = subclass
        super().__setattr__(name, part)

    @property
    def group(self) -> Any:
        """A consumer tells neither its member id nor its generation, and cannot rejoin."""
        return self._coordinator

    async def refresh(self) -> None:
        """Nor can it be made to read the metadata again."""
        await self._client.force_metadata_update()


class _Client(AIOKafkaClient):  # type: ignore[misc]
    tasks: ClientTasks
    ask_for_brokers: Callable[[], Awaitable[Any]]
    _sync_task: Any
    fetched: Any = ()

    async def bootstrap(self) -> None:
        # Its own makes a connection for this, and drops it unclosed if it is cancelled.
        self.cluster.update_metadata(await self.ask_for_brokers())
        if not self.cluster.brokers():
            raise KafkaConnectionError("The cluster lists no broker")
        self._sync_task = self._sync_task or self.tasks.spawn(self._md_synchronizer())

    async def _get_conn(self, *args: Any, **kwargs: Any) -> Any:
        connection = None if self.tasks.stopped else await super()._get_conn(*args, **kwargs)
        if connection is not None and type(connection) is AIOKafkaConnection:
            connection.__class__, connection.tasks = _Connection, self.tasks
            self.tasks.adopt(connection)
        return connection

    async def send(self, node: int, request: Any, **kwargs: Any) -> Any:
        if isinstance(request, FetchRequest) and self.tasks.fetch_wait:
            # One setting cannot be both short, for a partition that waits its turn, and cheap.
            request._max_wait_ms = round(self.tasks.fetch_wait() * 1000)
        elif isinstance(request, MetadataRequest):  # An admin client's, which may list every topic.
            request._allow_auto_topic_creation = False
        answer = await super().send(node, request, **kwargs)
        if isinstance(request, FetchRequest):
            # Most partitions have neither an error nor records, and the client is slow to see it.
            news = [(name, [p for p in found if p[1] or p[-1]]) for name, found in answer.topics]
            self.fetched = answer.topics = news
        # As an unknown error, a refusal could not be told from a write that may have been stored.
        for _, results in answer.topics if isinstance(request, ProduceRequest) else ():
            for at, (partition, code, *rest) in enumerate(results):
                if code == INVALID_RECORD:
                    results[at] = partition, InvalidRecordError.errno, *rest
        return answer


class _Connection(AIOKafkaConnection):  # type: ignore[misc]
    tasks: ClientTasks

    def send(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(request, MetadataRequest) and request._allow_auto_topic_creation is None:
            # A client lets the broker create any topic that it asks about, as one just deleted.
            topics = request._topics or self.tasks.topics
            request = MetadataRequest(topics, allow_auto_topic_creation=False)
        return super().send(request, *args, **kwargs)


class _Coordinator(GroupCoordinator):  # type: ignore[misc]
    def _do_commit_offsets(self, *args: Any) -> Any:
        # A commit is shielded, in a task that would outlive the client and fail unheard.
        return self._client.tasks.spawn(super()._do_commit_offsets(*args))


class _Fetcher(Fetcher):  # type: ignore[misc]
    async def _proc_fetch_request(self, *args: Any) -> Any:
        fetched = await super()._proc_fetch_request(*args)
        # It has not waited since the answer came, so the records that are not recast are from it.
        topics, self._client.fetched = self._client.fetched, ()
        for topic, partitions in topics:
            for partition, *_, raw in partitions:
                result = self._records.get((topic, partition))
                records: Any = getattr(result, "_partition_records", None)
                if type(records) is PartitionRecords:
                    records.__class__ = _Records
                    records._records_iterator = unpack(_Records._unpack_records, records, raw)
        return fetched


class _Records(PartitionRecords):  # type: ignore[misc]
    def __iter__(self) -> Any:
        return self._records_iterator  # Spares a call of `__next__` for each record.

    def _contains_abort_marker(self, batch: Any) -> bool:
        # Compaction can empty a transaction's marker (KAFKA-7467), and aiokafka cannot pass one.
        try:
            return bool(super()._contains_abort_marker(batch))
        except KafkaError:
            return False


def unpack(original: Callable[[Any], Any], fetch: Any, raw: bytes) -> Iterator[Any]:
    """aiokafka would stop for good at a header name that is not UTF-8. Its slow parser goes on."""
    aborted = list(fetch._aborted_transactions)
    try:
        yield from original(fetch)
    except UnicodeDecodeError:
        start, fetch._records = fetch.next_fetch_offset, _Batches(raw)
        fetch._aborted_transactions, fetch._aborted_producers = aborted, set()
        yield from (record for record in original(fetch) if record.offset >= start)


class _Batches(_MemoryRecordsPy):  # type: ignore[misc]
    def next_batch(self) -> Any:
        raw, batch = bytes(self._next_slice), super().next_batch()
        if raw[self.MAGIC_OFFSET] >= 2:  # Older formats have no headers.
            fast, batch = batch, _DefaultRecordBatchPy(raw)
            batch.validate_crc = fast.validate_crc
            batch._maybe_uncompress()
            batch._buffer = _Lenient(batch._buffer)
        return batch


class _Lenient(bytes):
    def __getitem__(self, at: Any) -> Any:
        return _Lenient(super().__getitem__(at)) if type(at) is slice else super().__getitem__(at)

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        try:
            return super().decode()
        except UnicodeDecodeError:
            return Escaped(super().decode(errors="backslashreplace"))
