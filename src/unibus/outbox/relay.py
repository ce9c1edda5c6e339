"""The relay: moves committed rows to the broker.

A lease lets one relay of a namespace send while the others stand by. It only saves duplicates.
Order and completeness rest on something that also holds for a relay that wakes from a freeze:
a row is sent only after, or behind, every earlier row of its key, and deleted only once confirmed.
"""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass

from unibus import Disconnected, NotFound, PublishManyError, Retry, UnibusError
from unibus._codec import wire
from unibus._engine.publish.envelopes import copy_envelope
from unibus._engine.publish.publisher import Publisher
from unibus._engine.runtime import Runtime
from unibus._telemetry import conventions as names
from unibus._util.faults import Backoff, Fault
from unibus._util.logs import log
from unibus._util.text import describe_error, printable
from unibus.bus import Bus, engine_of
from unibus.driver.tasks import cancel_and_wait, gather_or_cancel, spawn, wait_for
from unibus.errors import REFUSED, UNSENDABLE, InvalidMessage
from unibus.outbox.database import LISTENING_DRIVERS, listen
from unibus.outbox.store import OutboxStats, RowFailure, Store
from unibus.outbox.tables import FAILING, READY, SET_ASIDE, Row

_RENEWALS_PER_LEASE = 5
_PAUSE = 0.25
_UNANSWERED = Retry(delay=0.5, max_delay=30.0)
# Work that reads every row rests this many times as long as it took.
_REST_FACTOR = 50


@dataclass(frozen=True)
class RelaySettings:
    batch_size: int
    poll_interval: float
    lease: float
    retry: Retry
    notify: bool


running: "dict[Relay, Bus]" = {}
"""This process's relays, each with its bus."""


class Relay:
    def __init__(self, bus: Bus, store: Store, settings: RelaySettings) -> None:
        self.loop = asyncio.get_running_loop()
        self._bus = bus
        self._store = store
        self._settings = settings
        self._owner = wire.new_id()
        self._runtime: Runtime | None = None
        self._leading_until = 0.0
        self._stopping = False
        self._wake = {READY: asyncio.Event(), FAILING: asyncio.Event()}
        self._holding = asyncio.Lock()
        """Keeps a row from being held behind one that is just being deleted."""
        self._unanswered_rounds = 0
        self._telemetry = engine_of(bus).telemetry()
        self._database_trouble = Fault("The outbox's database")
        self._send_trouble = Fault("Sending from the outbox")

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        store, settings = self._store, self._settings
        for other in set(await store.namespaces()) - {store.namespace}:
            log.warning(
                'This relay serves the namespace "%s". The rows of "%s" need a relay of their own.',
                *(store.namespace, printable(other)),
            )
        # The point of an outbox is that the application works while the broker does not.
        try:
            await self._connect()
        except Disconnected as error:
            self._send_trouble.report(error)
        chores = [self._keep_lease, self._free_abandoned, self._measure]
        helpers = [spawn(self._repeat(chore)) for chore in chores]
        helpers.append(spawn(self._telemetry.watch()))
        if settings.notify and store.database.engine.driver in LISTENING_DRIVERS:
            helpers.append(spawn(self._listen()))
        loops = [spawn(self._repeat(functools.partial(self._send_loop, s))) for s in self._wake]
        running[self] = self._bus
        try:
            yield
        finally:
            del running[self]
            await self._stop(loops, helpers)

    async def unsent(self) -> int:
        """Count the rows that will go without anybody's help, and look for them at once."""
        stats = await self._store.stats()
        if stats.ready:
            self._wake[READY].set()
        return stats.ready + stats.failing

    async def _stop(
        self, loops: list[asyncio.Task[None]], helpers: list[asyncio.Task[None]]
    ) -> None:
        self._stopping = True
        self._wake_all()
        try:
            # A batch that is cut short would be sent twice.
            if self._runtime is not None and self._runtime.connection.up.is_set():
                await asyncio.wait(loops, timeout=engine_of(self._bus).settings.grace)
        finally:
            await cancel_and_wait([*loops, *helpers])
            self._clear_gauges()
            try:
                with contextlib.suppress(UnibusError, TimeoutError):  # Then it runs out.
                    async with asyncio.timeout(self._settings.lease):
                        await self._store.give_up_lease(self._owner)
            finally:
                if self._runtime is not None:
                    await self._bus.__aexit__()

    async def _connect(self) -> Runtime:
        if self._runtime is None:
            await self._bus.__aenter__()
            self._runtime = engine_of(self._bus).runtime()
        return self._runtime

    async def _repeat(self, step: Callable[[], Awaitable[None]]) -> None:
        backoff = None
        while not self._stopping:
            try:
                await step()
            except Exception as error:
                self._database_trouble.report(error)
                backoff = backoff or Backoff()
                await backoff.wait()
            else:
                backoff = None

    def _wake_all(self) -> None:
        for event in self._wake.values():
            event.set()

    @property
    def _leading(self) -> bool:
        return time.monotonic() < self._leading_until

    async def _keep_lease(self) -> None:
        lease = self._settings.lease
        try:
            # A relay that cannot reach the broker lets its lease run out, for one that can.
            await (await self._connect()).connection.up.wait()
        except UnibusError as error:
            self._send_trouble.report(error)
        else:
            asked_at = time.monotonic()
            taken = await self._store.take_lease(self._owner, lease)
            self._database_trouble.clear()
            if taken and not self._leading:
                log.info("This relay now sends the outbox's rows.", extra={"owner": self._owner})
                self._wake_all()
            self._leading_until = asked_at + lease if taken else 0.0
        await asyncio.sleep(lease / _RENEWALS_PER_LEASE)

    async def _send_loop(self, state: int) -> None:
        """Send one batch, or wait. Failing rows have a loop of their own, so they slow no other."""
        wake, runtime = self._wake[state], self._runtime
        wake.clear()
        if self._leading and runtime is not None and runtime.connection.up.is_set():
            async with self._holding:
                rows, busy = await self._store.next_batch(state, self._settings.batch_size)
            if rows and self._leading:
                await self._send(runtime, rows, state)
            if busy:
                return
        interval = self._settings.poll_interval
        await wait_for(wake, interval if state == READY else min(max(interval, _PAUSE), 1.0))

    async def _send(self, runtime: Runtime, rows: list[Row], state: int) -> None:
        result = BatchResult(runtime.publisher)
        await result.send(rows)
        sent = [row.seq for row in result.confirmed]
        if state == READY:
            await self._store.delete(sent)
        elif sent:
            async with self._holding:
                await self._store.release({row.lane for row in result.confirmed if row.lane})
                await self._store.delete(sent)
            self._wake[READY].set()
        failures = list(result.failures.values())
        if not failures:
            self._unanswered_rounds = 0
            self._send_trouble.clear()
        elif not await runtime.connection.probe():
            # An outage, which the connection logs. It is no row's fault.
            await asyncio.sleep(_PAUSE)
        else:
            self._send_trouble.report(failures[0][1])
            self._unanswered_rounds += not all(is_refusal(error) for _, error in failures)
            row_failures = [self._row_failure(row, error) for row, error in failures]
            await self._store.record(row_failures)
            _log_set_aside(rows, row_failures)

    def _row_failure(self, row: Row, error: UnibusError) -> RowFailure:
        text, policy = wire.clipped(printable(describe_error(error)), 2000), self._settings.retry
        if not is_refusal(error):
            due_at = time.time() + _UNANSWERED.backoff(self._unanswered_rounds)
            return RowFailure(row.seq, FAILING, row.attempts, due_at, text)
        attempts = row.attempts + 1
        if attempts >= policy.attempts:
            return RowFailure(row.seq, SET_ASIDE, attempts, 0.0, text)
        return RowFailure(row.seq, FAILING, attempts, time.time() + policy.backoff(attempts), text)

    async def _free_abandoned(self) -> None:
        began = time.monotonic()
        if self._leading and (lanes := await self._store.abandoned_lanes()):
            await self._store.release(lanes)
            self._wake[READY].set()
        await _rest(began, self._settings.lease)

    async def _measure(self) -> None:
        began = time.monotonic()
        if self._telemetry.metering:
            try:
                counts = dataclasses.asdict(await self._store.stats())
            except UnibusError:
                self._clear_gauges()  # A gap is truer than an old value.
                raise
            gauges, ours = self._telemetry.instruments, {names.NAMESPACE: self._store.namespace}
            gauges.outbox_lag[self] = ours, counts.pop("lag")
            for state, number in counts.items():
                gauges.outbox_rows[self, state] = {**ours, names.STATE: state}, number
        await _rest(began, 1.0)

    def _clear_gauges(self) -> None:
        self._telemetry.instruments.outbox_lag.pop(self, None)
        for field in dataclasses.fields(OutboxStats):
            self._telemetry.instruments.outbox_rows.pop((self, field.name), None)

    async def _listen(self) -> None:
        database = self._store.database
        fault = Fault("Listening for new rows, without which the relay polls,")

        def wake() -> None:
            fault.clear()
            self._wake[READY].set()

        while not self._stopping:
            try:
                await listen(database.engine, self._store.namespace, wake)
            except Exception as error:
                fault.report(database.translate(error), quietly=self._stopping)
            if not self._stopping:
                await asyncio.sleep(1.0)


async def _rest(began: float, least: float) -> None:
    await asyncio.sleep(max(least, min(30.0, _REST_FACTOR * (time.monotonic() - began))))


def _log_set_aside(rows: list[Row], row_failures: list[RowFailure]) -> None:
    if final := [failure for failure in row_failures if failure.state == SET_ASIDE]:
        row = next(row for row in rows if row.seq == final[0].seq)
        log.error(
            'The outbox has set aside message %r for "%s"%s. See "unibus outbox list". %s',
            *(row.id, printable(row.topic)),
            f", and {len(final) - 1} more" if len(final) > 1 else "",
            final[0].error,
            extra={"topic": row.topic},
        )


def is_refusal(error: UnibusError) -> bool:
    """Whether this message was turned down, as opposed to the broker being absent or busy."""
    return isinstance(error, UNSENDABLE) or isinstance(error.__cause__, (*REFUSED, NotFound))


def _kind(row: Row) -> tuple[object, ...]:
    # Within a header's value, JSON would have escaped the quotes.
    names = wire.PRIORITY, wire.SLOT, wire.CANCELS
    return row.definition, *(f',"{name}":' in row.headers for name in names)


class BatchResult:
    """Sends one batch, so that no row passes an earlier one of its key. Afterwards a row is in
    `confirmed`, in `failures`, or behind a failure of its key."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self.confirmed: list[Row] = []
        self.failures: dict[str | int, tuple[Row, UnibusError]] = {}
        """Only the first of each key, since a failing row is tried again with no look ahead."""

    async def send(self, rows: Sequence[Row]) -> None:
        topics = defaultdict(list)
        for row in rows:
            topics[row.topic].append(row)
        await gather_or_cancel(map(self._send_topic, topics.values()))

    async def _send_topic(self, rows: list[Row]) -> None:
        # Rows travel together only if what refuses them all is true of each.
        for _, run in itertools.groupby(rows, _kind):
            remaining = list(run)
            while remaining := [row for row in remaining if self._may_go(row)]:
                if await self._try(remaining):
                    break

    async def _try(self, rows: list[Row]) -> bool:
        """Send rows. False if an invalid one kept all of them from going."""
        envelopes = []
        for row in rows:
            try:
                envelopes.append(copy_envelope(row.body, row.wire_headers()))
            except InvalidMessage as error:
                self._fail(row, error)
        if len(envelopes) < len(rows):
            return False
        errors: Sequence[UnibusError | None] = [None] * len(rows)
        try:
            if wire.CANCELS in envelopes[0].headers:
                await self._publisher.cancel(rows[0].reference(), envelopes)
            else:
                await self._publisher.publish(rows[0].reference(), envelopes, many=True)
        except PublishManyError as many:
            errors = many.errors
        except UnibusError as error:
            errors = [error] * len(rows)
        any_invalid = any(isinstance(error, InvalidMessage) for error in errors)
        for row, outcome in zip(rows, errors, strict=True):
            if outcome is None:
                self.confirmed.append(row)
            elif isinstance(outcome, InvalidMessage) or not any_invalid:
                self._fail(row, outcome)
        return not any_invalid

    def _may_go(self, row: Row) -> bool:
        failure = self.failures.get(row.lane or row.seq)
        return failure is None or row.seq < failure[0].seq

    def _fail(self, row: Row, error: UnibusError) -> None:
        if self._may_go(row):
            self.failures[row.lane or row.seq] = row, error
