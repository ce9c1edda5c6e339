"""Sending to one destination: batching, sending again, keeping order, meeting deadlines."""

import asyncio
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from unibus._engine.connection.connection import Connection
from unibus._engine.connection.topology import Topology
from unibus._util.faults import Backoff
from unibus.driver import PublishUnknown, UnibusError, cancel_and_wait, spawn
from unibus.driver.model import Destination, Envelope, GroupSpec, SideQueue, topic_of
from unibus.errors import FINAL, NOT_STORED, BrokerError, NotFound, PublishError, PublishRefused

# While the broker confirms nothing, publishes beyond these are refused at once.
MAX_WAITING = 10_000
MAX_WAITING_BYTES = 64 * 2**20
_STALLED_AFTER = 1.0


Errors: TypeAlias = Sequence[PublishError | None]
_CONFIRMED: Errors = (None,)


@dataclass(slots=True, eq=False)
class _Call:
    """What the items of one caller share, if there are several."""

    deadline: float
    errors: list[PublishError | None]
    open: int
    failed_keys: set[str | None] = field(default_factory=set)


@dataclass(slots=True, eq=False)
class _Item:
    envelope: Envelope
    future: asyncio.Future[Errors]
    deadline: float
    call: _Call | None = None
    index: int = 0
    maybe_stored: int = 0
    """How many sends may have stored it, one that is under way included."""

    @property
    def due(self) -> float:
        return self.deadline if self.call is None else self.call.deadline


class SendQueue:
    """Sends whatever has gathered while earlier sends were under way. Never waits to fill up."""

    def __init__(
        self, connection: Connection, topology: Topology, destination: Destination, timeout: float
    ) -> None:
        self._connection = connection
        self._topology = topology
        self._destination = destination
        self._timeout = timeout
        self._capabilities = connection.capabilities
        self._loop = asyncio.get_running_loop()
        self._queue: deque[_Item] = deque()
        self._ordered = topic_of(destination).ordered and not isinstance(destination, SideQueue)
        self._behind: dict[str | None, deque[_Item]] = {}
        """For each key that has an item queued or under way, the items that must follow it."""
        self._open: dict[_Item, None] = {}
        self._open_bytes = 0
        self._progress_at = 0.0
        self._last_error: UnibusError | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = math.inf
        self._senders: set[asyncio.Task[None]] = set()
        self._sender_starting = False

    def submit(
        self, envelopes: Sequence[Envelope], deadline: float | None = None
    ) -> asyncio.Future[Errors]:
        """Queue at least one envelope. The deadline moves on whenever one of them is confirmed."""
        now = self._loop.time()
        future: asyncio.Future[Errors] = self._loop.create_future()
        deadline = deadline or now + self._timeout
        if not self._open:
            self._progress_at = now
        refused = now - self._progress_at > _STALLED_AFTER and (
            len(self._open) >= MAX_WAITING or self._open_bytes >= MAX_WAITING_BYTES
        )
        if len(envelopes) == 1:
            self._add(_Item(envelopes[0], future, deadline), refused)
        else:
            call = _Call(deadline, [None] * len(envelopes), len(envelopes))
            for index, envelope in enumerate(envelopes):
                self._add(_Item(envelope, future, deadline, call, index), refused)
        if deadline < self._timer_at:
            self._set_timer(deadline)
        if not self._sender_starting:
            self._start_sender()
        return future

    async def close(self, timeout: float) -> None:
        """Give pending sends a moment to finish, then fail them."""
        try:
            if self._senders and self._connection.up.is_set():
                await asyncio.wait(self._senders, timeout=timeout)
        finally:
            self._fail(list(self._open), "the bus closed first.")
            self._set_timer(None)
            await cancel_and_wait(self._senders)

    def _add(self, item: _Item, refused: bool) -> None:
        self._open[item] = None
        self._open_bytes += len(item.envelope.body)
        if refused:
            self._fail([item], f"too many publishes are waiting. {self._why()}")
        elif not self._ordered:
            self._queue.append(item)
        elif (behind := self._behind.get(item.envelope.key)) is not None:
            behind.append(item)
        else:
            self._behind[item.envelope.key] = deque()
            self._queue.append(item)

    def _start_sender(self) -> None:
        busy = len(self._senders)
        if self._sender_starting or busy >= self._capabilities.max_sends:
            return
        if len(self._queue) >= (self._capabilities.min_batch if busy else 1):
            self._sender_starting = True
            self._senders.add(spawn(self._send_all()))

    async def _send_all(self) -> None:
        self._sender_starting = False
        backoff = None
        try:
            while self._queue:
                if not self._connection.up.is_set():
                    await self._connection.up.wait()
                if not (batch := self._take()):
                    continue
                self._start_sender()
                if again := await self._send(batch):
                    backoff = backoff or Backoff()
                    await backoff.wait()
                else:
                    backoff = None
                self._requeue(batch, again)
        finally:
            self._senders.discard(asyncio.current_task())

    def _take(self) -> list[_Item]:
        batch: list[_Item] = []
        queue, limit = self._queue, self._capabilities.max_batch
        while queue and len(batch) < limit:
            item = queue.popleft()
            usual = item.call is None and not item.future.done()
            if not (usual or self._wanted(item)):
                self._advance(item.envelope.key)
                continue
            batch.append(item)
            if self._ordered and self._capabilities.ordered_batches:
                behind = self._behind[item.envelope.key]
                while behind and len(batch) < limit:
                    if self._wanted(follower := behind.popleft()):
                        batch.append(follower)
        return batch

    def _wanted(self, item: _Item) -> bool:
        if item.future.done():
            self._finish(item, "its caller was cancelled.")
            return False
        if item.call is not None and item.envelope.key in item.call.failed_keys:
            self._finish(item, "an earlier message with its key failed.")
        return item in self._open

    async def _send(self, batch: list[_Item]) -> list[_Item]:
        """Send once, and return the items to send again."""
        for item in batch:
            item.maybe_stored += 1
        envelopes, connection = [item.envelope for item in batch], self._connection
        results: Sequence[UnibusError | None]
        try:
            results = await connection.once(
                lambda: connection.transport.send(self._destination, envelopes), self._timeout
            )
            if len(results) != len(batch):
                raise BrokerError(f"The adapter gave {len(results)} results for {len(batch)}.")
        except UnibusError as error:
            results = [error] * len(batch)
        now, again, missing = self._loop.time(), [], False
        if None in results:
            self._progress_at, self._last_error = now, None
        for item, result in zip(batch, results, strict=True):
            if result is None:
                if item.call is not None:
                    item.call.deadline = now + self._timeout
                self._finish(item, None)
            elif self._judge(item, result):
                again.append(item)
                missing = missing or isinstance(result, NotFound)
        if missing:
            try:
                await self._topology.restore(self._destination)
            except FINAL as error:
                for item in again:
                    self._finish(item, str(error), error)
                return []
            except UnibusError as error:
                self._last_error = error
        return again

    def _judge(self, item: _Item, failure: UnibusError) -> bool:
        """Take note of a failed send, and say whether to send the item again."""
        self._last_error = self._connection.translate(failure)
        if isinstance(failure, NOT_STORED):
            item.maybe_stored -= 1
        if isinstance(failure, FINAL):
            self._finish(item, str(failure), failure)
        return not isinstance(failure, FINAL)

    def _requeue(self, batch: list[_Item], again: list[_Item]) -> None:
        if not self._ordered:
            self._queue.extendleft(reversed(again))
            return
        for item in reversed(again):
            self._behind[item.envelope.key].appendleft(item)
        for key in {item.envelope.key: None for item in batch}:
            self._advance(key)

    def _advance(self, key: str | None) -> None:
        """Let the next item of a key go."""
        if self._ordered:
            if behind := self._behind[key]:
                self._queue.append(behind.popleft())
            else:
                del self._behind[key]

    def _finish(self, item: _Item, reason: str | None, cause: Exception | None = None) -> None:
        if self._open.pop(item, True):
            return
        self._open_bytes -= len(item.envelope.body)
        error = None if reason is None else self._error(item, reason, cause)
        errors = _CONFIRMED if error is None else (error,)
        if (call := item.call) is not None:
            call.errors[item.index] = error
            if error is not None and self._ordered:
                call.failed_keys.add(item.envelope.key)
            call.open -= 1
            if call.open:
                return
            errors = call.errors
        if not item.future.done():
            item.future.set_result(errors)

    def _error(self, item: _Item, reason: str, cause: Exception | None) -> PublishError:
        target = _describe(self._destination)
        error = (
            PublishUnknown(f"Outcome unknown: a message for {target} may be stored: {reason}")
            if item.maybe_stored
            else PublishRefused(f"Refused: a message for {target} was not stored: {reason}")
        )
        error.__cause__ = cause
        return error

    def _fail(self, items: Sequence[_Item], reason: str) -> None:
        for item in items:
            self._finish(item, reason, self._last_error or self._connection.fault.error)

    def _why(self) -> str:
        return self._connection.fault.reason or str(
            self._last_error or f"The broker did not answer.{self._connection.own_fault()}"
        )

    def _set_timer(self, when: float | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_at = math.inf if when is None else when
        self._timer = None if when is None else self._loop.call_at(when, self._expire)

    def _expire(self) -> None:
        # One timer serves every call, and takes those that are nearly due with it.
        horizon = self._loop.time() + 0.02
        if overdue := [item for item in self._open if item.due <= horizon]:
            self._fail(overdue, f"no confirmation within {self._timeout:g} s. {self._why()}")
            for key, behind in self._behind.items():
                self._behind[key] = deque(item for item in behind if item in self._open)
            for _ in range(len(self._queue)):
                if (item := self._queue.popleft()) in self._open:
                    self._queue.append(item)
                else:
                    self._advance(item.envelope.key)
        self._set_timer(min((item.due for item in self._open), default=None))


def _describe(destination: Destination) -> str:
    if isinstance(destination, SideQueue):
        entries = "dead letters" if destination.kind == "dead" else "crash markers"
        return f"the {entries} of {_describe(destination.group)}"
    if isinstance(destination, GroupSpec):
        return f'group "{destination.name}" on "{destination.topic.name}"'
    return f'"{destination.name}"'
