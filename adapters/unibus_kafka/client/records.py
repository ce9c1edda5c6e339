"""Reading past a header name that is not UTF-8, at which aiokafka would stop for good."""

from collections.abc import Callable, Iterator
from typing import Any

from aiokafka.record.default_records import _DefaultRecordBatchPy
from aiokafka.record.memory_records import _MemoryRecordsPy

from unibus_kafka.wire import Escaped


def unpack(original: Callable[[Any], Any], fetch: Any, raw: bytes) -> Iterator[Any]:
    """After such a name, read the fetch again with the client's slow parser."""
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
