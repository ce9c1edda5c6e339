"""Moving records from aiokafka into the partitions' buffers, when the worker has room for some.

Until then aiokafka keeps one fetch for each partition, as bytes that cost nothing to hold.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from aiokafka import TopicPartition

from unibus.driver import Deadline
from unibus_kafka.partition import Partition

_LEAST_UNPACKED, _MOST_UNPACKED = 64, 192
"""Records that aiokafka unpacks at once. Many more would set the garbage collector off."""

_REST = 0.1
_NOTHING = TopicPartition("", -1)  # To getmany, no partitions means all of them.


class Poller:
    """Polls for one tenure's partitions, leaving out those whose buffer is full.

    Each partition in a fetch costs the client as much as several records, and the group's own
    topic is nearly always empty. So while records come a few at a time, it rests between fetches.
    """

    def __init__(self, consumer: Any, partitions: dict[TopicPartition, Partition]) -> None:
        self._consumer = consumer
        self._partitions = partitions
        self._loop = asyncio.get_running_loop()
        self._polling: Deadline | None = None
        self._paused: set[TopicPartition] = set()
        self._resting_until = 0.0
        self._polled: dict[TopicPartition, int | None] = {}
        """When each partition of the group's own topic had last been fetched as it woke."""

    def interrupt(self) -> None:
        """End the wait for records, because there is something else to do."""
        if self._polling is not None:
            self._polling.expire()

    async def idle(self, wait: float) -> None:
        """Wait without reading. aiokafka reports what went wrong in a join only to a poll."""
        await self._get([_NOTHING], wait, 1)

    async def poll(self, stocked: Sequence[Partition], limit: int, wait: float) -> bool:
        """Say whether any records came. `stocked` are the partitions that have a buffer."""
        sated = [partition for partition in stocked if not partition.hungry]
        now = time.monotonic()
        if now < self._resting_until:
            wait = min(wait, self._resting_until - now)
        else:
            # A partition that is merely left out keeps one raw fetch in aiokafka, ready for when it
            # is wanted. That fetch delays the others a little, which a parked record is not worth.
            self._pause({partition.tp for partition in sated if partition.inbox})
        wanted = self._partitions.keys() - {p.tp for p in sated} if sated else self._partitions
        most = min(max(limit, _LEAST_UNPACKED), _MOST_UNPACKED)
        fetched = await self._get(list(wanted) or [_NOTHING], wait, most)
        count = 0
        for tp, records in fetched.items():
            partition = self._partitions[tp]
            partition.add(records)
            count += len(records)
            if partition.inbox:
                self._polled.clear()
        if 0 < count < most and now >= self._resting_until:
            self._rest_if_empty()
        return count > 0

    async def _get(
        self, wanted: list[TopicPartition], wait: float, most: int
    ) -> dict[TopicPartition, list[Any]]:
        try:
            with Deadline(self._loop, None) as self._polling:
                found: dict[TopicPartition, list[Any]] = await self._consumer.getmany(
                    *wanted, timeout_ms=wait * 1000, max_records=most
                )
                return found
        except TimeoutError:
            return {}

    def _rest_if_empty(self) -> None:
        """Let the group's own topic rest, once a fetch of all of it has brought nothing."""
        inbox = {tp for tp, partition in self._partitions.items() if partition.inbox}
        awake = (inbox - self._paused) & self._consumer.assignment()
        polled = {tp: self._consumer.last_poll_timestamp(tp) for tp in awake}
        if polled.keys() != self._polled.keys():
            self._polled = polled
        elif polled and all(when != self._polled[tp] for tp, when in polled.items()):
            self._polled.clear()
            self._resting_until = time.monotonic() + _REST
            self._pause(inbox)

    def _pause(self, paused: set[TopicPartition]) -> None:
        """Pause these partitions, and no others."""
        if paused != self._paused:
            assigned = self._consumer.assignment()
            self._consumer.resume(*(self._paused - paused) & assigned)
            self._consumer.pause(*paused & assigned)
            self._paused = paused
