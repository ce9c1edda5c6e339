"""Crash markers: entries in a group's side queue that say which messages a worker is running."""

import asyncio
import contextlib
from collections.abc import Collection
from dataclasses import dataclass

from unibus._codec import wire
from unibus._engine.conditions import RECENT
from unibus._engine.runtime import Consumer
from unibus._util.faults import Backoff
from unibus.driver import Delivery, Envelope, SideQueue, cancel_and_wait, spawn, wait_for
from unibus.errors import NotFound, UnibusError

_WORKER = "unibus-worker"
_ISOLATED = "unibus-turn"
"""How many suspects were isolated together, if they were."""
_SUSPECT = "unibus-suspect"
"""The one fingerprint of a marker without a list. Its message ran alone."""

MAX_MARKED = 1000
_WRITE_TIMEOUT = 5.0
_SCAN_TIMEOUT = 30.0
_REST_AFTER_FAILURE = 15.0
_SWEEP_DELAY = 1.0
_CLOSE_TIMEOUT = 5.0
_SEARCHES = 10


@dataclass(frozen=True)
class Marker:
    """Another worker's marker. Unless it goes soon, that worker died running these messages."""

    entry: str
    worker: str
    fingerprints: frozenset[str]
    isolated: int
    written_at: float


class Markers:
    """One group's markers.

    A scan of the side queue takes a second on some brokers, and one outage can make a suspect of
    every message that a worker holds. So one task scans, and each scan serves all who wait for it.
    """

    def __init__(self, consumer: Consumer, worker: str) -> None:
        self._runtime, self._label = consumer.runtime, consumer.subscription.label
        self._queue = SideQueue(consumer.group, "trial")
        self._worker = worker
        self._ttl = max(86_400, consumer.subscription.max_lease * 2)
        self._spent: dict[str, int] = {}
        """Entries to remove, and how many scans each has been missing from."""
        self._waiters: list[asyncio.Future[None]] = []
        self._wanted = asyncio.Event()
        self._urgent = asyncio.Event()
        self._scanner: asyncio.Task[None] | None = None
        self._found: dict[str, list[Marker]] = {}
        self._scanned_at = 0.0
        self._failed_at = -_REST_AFTER_FAILURE

    async def write(self, entry: str, fingerprints: Collection[str], isolated: int) -> None:
        """Store a marker if the broker takes it soon. A full broker needs its workers to go on."""
        runtime, loop = self._runtime, asyncio.get_running_loop()
        if loop.time() - self._failed_at < _REST_AFTER_FAILURE:
            return
        now = wire.format_time(runtime.clock.now())
        headers = {wire.ENTRY: entry, _WORKER: self._worker, wire.TIME: now}
        if isolated:
            headers[_ISOLATED] = str(isolated)
        envelope = Envelope(" ".join(fingerprints).encode(), headers, entry)
        deadline = loop.time() + _WRITE_TIMEOUT
        (error,) = await runtime.publisher.send(self._queue, [envelope], deadline)
        if error is not None:
            self._failed_at = loop.time()
            self._warn(error)

    def discard(self, entry: str) -> None:
        """Remove a marker soon. One that stays matters only if its messages come again."""
        self._spent.setdefault(entry, 0)
        self._want_scan()

    async def naming(self, fingerprint: str, since: float) -> list[Marker]:
        """Other workers' markers of a message, by a scan that began after `since`."""
        if self._scanned_at <= since:
            await self.scan()
        return self._found.get(fingerprint, [])

    async def scan(self) -> None:
        """Wait for a scan that has not begun yet. It may fail."""
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._want_scan()
        self._urgent.set()
        await waiter

    async def close(self) -> None:
        """Give the last markers a moment to be removed."""
        if self._spent and self._runtime.connection.up.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT):
                    while self._spent:
                        await self.scan()
        await cancel_and_wait([self._scanner])

    def _want_scan(self) -> None:
        self._scanner = self._scanner or spawn(self._keep_scanning())
        self._wanted.set()

    async def _keep_scanning(self) -> None:
        backoff = Backoff()
        while True:
            await self._wanted.wait()
            await wait_for(self._urgent, _SWEEP_DELAY)
            await self._runtime.connection.up.wait()
            self._wanted.clear()
            self._urgent.clear()
            waiters, self._waiters = self._waiters, []
            began, failed = self._runtime.clock.now(), False
            try:
                async with asyncio.timeout(_SCAN_TIMEOUT):
                    self._found = await self._scan(began)
                self._scanned_at = began
            except NotFound:
                self._spent.clear()
            except (UnibusError, TimeoutError) as error:
                failed = True
                self._warn(error)
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)
            if failed or self._spent:
                await backoff.wait()
            else:
                backoff = Backoff()
            if self._spent:
                self._wanted.set()

    async def _scan(self, now: float) -> dict[str, list[Marker]]:
        found: dict[str, list[Marker]] = {}
        due = list(self._spent)
        async with self._runtime.side_queues.browse(self._queue) as browser:
            while page := await browser.next(100):
                markers = {delivery: _read(delivery, now) for delivery in page}
                gone = [
                    delivery
                    for delivery, marker in markers.items()
                    if marker.entry in self._spent or marker.written_at < now - self._ttl
                ]
                if gone:
                    await browser.remove(gone)
                for delivery in gone:
                    self._spent.pop(markers.pop(delivery).entry, None)
                for marker in markers.values():
                    for fingerprint in marker.fingerprints if marker.worker != self._worker else ():
                        found.setdefault(fingerprint, []).append(marker)
        # Another worker's scan may be hiding a marker, or it was never stored.
        for entry in self._spent.keys() & due:
            self._spent[entry] += 1
            if self._spent[entry] == _SEARCHES:
                del self._spent[entry]
        return found

    def _warn(self, error: Exception) -> None:
        text = (
            "Redelivered messages run without the search for one that kills its worker. "
            f"{str(error) or 'The broker did not answer.'}"
        )
        self._runtime.conditions.show(self._label, "markers", text, RECENT / 10)


def _read(delivery: Delivery, now: float) -> Marker:
    headers = delivery.headers
    names = headers.get(_SUSPECT) or delivery.body.decode(errors="replace")
    isolated = headers.get(_ISOLATED, "1" if _SUSPECT in headers else "")
    written = wire.parse_time(headers.get(wire.TIME))
    return Marker(
        headers.get(wire.ENTRY, ""),
        headers.get(_WORKER, ""),
        frozenset(names.split()),
        int(isolated) if isolated.isdecimal() else 0,
        written.timestamp() if written else now,
    )
