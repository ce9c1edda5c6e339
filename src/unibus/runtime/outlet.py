"""Sending to one destination: batching, sending again, keeping order, meeting deadlines."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from unibus.driver import Destination, Envelope, GroupSpec, Shelf, TopicSpec
from unibus.errors import (
    AccessDenied,
    Busy,
    ConfigError,
    NotFound,
    PublishError,
    PublishRefused,
    PublishUnknown,
    TopicMismatch,
    UnibusError,
    Unsupported,
)
from unibus.runtime.catalog import Catalog
from unibus.runtime.link import Link
from unibus.runtime.tasks import end, spawn
from unibus.runtime.trouble import Backoff

_REFUSED = (PublishRefused, AccessDenied, TopicMismatch, ConfigError, Unsupported)
_NOT_STORED = (*_REFUSED, Busy, NotFound)
_FINAL = (*_REFUSED, PublishUnknown)

# While the broker confirms nothing, publishes beyond these are refused at once.
MAX_WAITING = 10_000
MAX_WAITING_BYTES = 64 * 2**20
_STALLED_AFTER = 1.0
_CLOSED = "the bus closed first."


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
    doubts: int = 0
    """How many sends may have stored it, one that is under way included."""

    @property
    def due(self) -> float:
        return self.deadline if self.call is None else self.call.deadline


class Outlet:
    """Sends whatever has gathered while earlier sends were under way. Never waits to fill up."""

    def __init__(
        self, link: Link, catalog: Catalog, destination: Destination, timeout: float
    ) -> None:
        self._link = link
        self._catalog = catalog
        self._destination = destination
        self._timeout = timeout
        self._capabilities = link.capabilities
        self._loop = asyncio.get_running_loop()
        self._queue: deque[_Item] = deque()
        topic = destination.topic if isinstance(destination, GroupSpec) else destination
        self._ordered = isinstance(topic, TopicSpec) and topic.ordered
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
        plain = isinstance(destination, TopicSpec) and destination.durable and not self._ordered
        self._may_be_quiet = plain and link.transport.sends_in_caller
        self.quiet = False
        """Messages have been coming one at a time, and none is under way: use `send_now`."""
        self._no_caller = asyncio.Event()
        """Clear during `send_now`."""
        self._no_caller.set()
        self._closed = False

    def submit(
        self, envelopes: Sequence[Envelope], deadline: float | None = None
    ) -> asyncio.Future[Errors]:
        """Queue at least one envelope. The deadline moves on whenever one of them is confirmed."""
        now, self.quiet = self._loop.time(), False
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

    async def send_now(self, envelope: Envelope) -> Errors:
        """Send in the caller's task. What is not confirmed at once goes on as if submitted."""
        link, deadline = self._link, self._loop.time() + self._timeout
        if not link.up.is_set():
            return await self.submit((envelope,))
        self.quiet = False
        self._no_caller.clear()
        try:
            send = partial(link.transport.send, self._destination, (envelope,))
            (result,) = await link.once(send, self._timeout)
        except UnibusError as error:
            result = error
        finally:
            self._no_caller.set()
            if self._queue:
                self._start_sender()
        if result is None:
            self.quiet, self._last_error = not self._open, None
            return _CONFIRMED
        item = _Item(envelope, self._loop.create_future(), deadline, doubts=1)
        if not self._open:
            self._progress_at = self._loop.time()
        self._add(item, refused=False)
        self._judge(item, result)
        if self._closed:
            self._fail([item], _CLOSED)
        self._expire()
        self._start_sender()
        return await item.future

    async def close(self, timeout: float) -> None:
        """Give pending sends a moment to finish, then fail them."""
        try:
            if self._link.up.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(timeout):
                        await self._no_caller.wait()
                        if self._senders:
                            await asyncio.wait(self._senders)
        finally:
            self._closed = True
            self._fail(list(self._open), _CLOSED)
            self._set_timer(None)
            await end(self._senders)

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
        busy = len(self._senders) + (not self._no_caller.is_set())
        if self._sender_starting or busy >= self._capabilities.max_sends:
            return
        billed = busy and self._capabilities.billed_requests
        if len(self._queue) >= (self._capabilities.max_batch if billed else 1):
            self._sender_starting = True
            self._senders.add(spawn(self._send_all()))

    async def _send_all(self) -> None:
        self._sender_starting = False
        backoff, sent = None, 0
        try:
            while self._queue:
                if not self._link.up.is_set():
                    await self._link.up.wait()
                batch = self._take()
                if not batch:
                    continue
                self._start_sender()
                sent += len(batch)
                again = await self._send(batch)
                if again:
                    backoff = backoff or Backoff()
                    await backoff.wait()
                else:
                    backoff = None
                self._requeue(batch, again)
            if self._may_be_quiet and sent == 1 and self._last_error is None:
                self.quiet = not self._open and self._no_caller.is_set()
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
            item.doubts += 1
        envelopes, link = [item.envelope for item in batch], self._link
        results: Sequence[UnibusError | None]
        try:
            results = await link.once(
                lambda: link.transport.send(self._destination, envelopes), self._timeout
            )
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
                await self._catalog.restore(self._destination)
            except _FINAL as error:
                for item in again:
                    self._finish(item, str(error), error)
                return []
            except UnibusError as error:
                self._last_error = error
        return again

    def _judge(self, item: _Item, failure: UnibusError) -> bool:
        """Take note of a failed send, and say whether to send the item again."""
        self._last_error = self._link.translate(failure)
        if isinstance(failure, _NOT_STORED):
            item.doubts -= 1
        if isinstance(failure, _FINAL):
            self._finish(item, str(failure), failure)
        return not isinstance(failure, _FINAL)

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
            if item.doubts
            else PublishRefused(f"Refused: a message for {target} was not stored: {reason}")
        )
        error.__cause__ = cause
        return error

    def _fail(self, items: Sequence[_Item], reason: str) -> None:
        for item in items:
            self._finish(item, reason, self._last_error or self._link.trouble.error)

    def _why(self) -> str:
        return self._link.trouble.reason or str(self._last_error or "The broker did not answer.")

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
    if isinstance(destination, Shelf):
        shelf = "dead letters" if destination.kind == "dead" else "trial notes"
        return f"the {shelf} of {_describe(destination.group)}"
    if isinstance(destination, GroupSpec):
        return f'group "{destination.name}" on "{destination.topic.name}"'
    return f'"{destination.name}"'
