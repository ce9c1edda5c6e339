"""Running an application's own bus in a test."""

import asyncio
import contextlib
import dataclasses
import importlib.util
import inspect
import math
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from unibus import DeadLetter, Dedup, Middleware, Reject, Topic, UnibusError
from unibus._api.message import Message, received
from unibus._codec import decoder_for, wire
from unibus._codec.cipher import keyring, new_key
from unibus._engine.connection.backend import Backend
from unibus._engine.engine import engines
from unibus._util.text import describe_error
from unibus._util.validators import Duration, seconds
from unibus.bus import Bus, engine_of, use_engine
from unibus.testing.loops import EngineUnderTest, in_background, on_loop
from unibus.testing.traffic import Traffic, VirtualClock, WatchedBackend

T = TypeVar("T")


class _Assertions(Middleware):
    """Keeps a handler's failed assertion for the test, since a retry would hide it."""

    def __init__(self) -> None:
        self._failed: list[BaseException] = []

    async def handle(
        self, messages: Sequence[Message[Any]], call_next: Callable[[], Awaitable[None]]
    ) -> None:
        try:
            await call_next()
        except BaseException as error:
            pytest = sys.modules.get("pytest")
            kinds = (AssertionError, pytest.fail.Exception) if pytest else (AssertionError,)
            if BaseExceptionGroup("", [error]).subgroup(kinds) is None:
                raise
            self._failed.append(error)
            raise Reject(describe_error(error)) from error

    def check(self) -> None:
        """Raise the first that has failed since the last call."""
        failed, self._failed = self._failed, []
        if failed:
            raise failed[0]


class BusTest:
    """Runs the handlers of some buses, with the real retry, dead-letter and dedup logic.

    Within `async with`, the buses use a namespace of their own on `url` (by default, in memory),
    with their stores in memory and large payloads in a temporary folder. Backoffs, delays, expiry
    and dedup windows run in virtual time. Afterwards, all of that is removed and undone.

    A test that is not async uses a plain `with`, and gets a `SyncBusTest`.
    """

    def __init__(
        self, *buses: Bus, url: str | None = None, groups: Iterable[str] | None = None
    ) -> None:
        self._buses = buses
        self._name = f"test-{wire.new_id()[:12]}"
        self._url = url or f"memory://{self._name}"
        self._groups = None if groups is None else list(groups)
        self._key = new_key() if importlib.util.find_spec("cryptography") else ""
        self._clock = VirtualClock()
        self._traffic = Traffic(self._clock)
        self._assertions = _Assertions()
        self._tested: list[EngineUnderTest] = []
        self._stack = contextlib.AsyncExitStack()
        self._background = contextlib.ExitStack()

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._tested = []
            for bus in self._buses:
                self._tested.append(self._redirect(bus, folder, stack))
                await stack.enter_async_context(bus)
            stack.push_async_callback(self._clean_up)
            for bus, tested in zip(self._buses, self._tested, strict=True):
                await stack.enter_async_context(tested.testing(bus, self._groups))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()
        self._assertions.check()

    def __enter__(self) -> "SyncBusTest":
        return SyncBusTest(self, self._background.enter_context(in_background(self)))

    def __exit__(self, *exception: object) -> None:
        self._background.close()

    def now(self) -> datetime:
        """The virtual time, in UTC."""
        return datetime.fromtimestamp(self._clock.now(), UTC)

    @property
    def skipped(self) -> float:
        """Seconds that virtual time has jumped."""
        return self._clock.skipped

    async def idle(self, timeout: Duration = 60) -> None:
        """Wait until every message is done or dead, skipping over every backoff and delay.

        That includes the rows that a running outbox relay has yet to send. `timeout` is in real
        time. No schedule ticks meanwhile.
        """
        await self._run_until(math.inf, timeout)

    async def advance(self, duration: Duration, timeout: Duration = 60) -> None:
        """Let virtual time pass, and wait for all that is due by then. Zero is allowed.

        Schedules tick only here. `timeout` begins again with each tick.
        """
        now = self._clock.now()
        target = now + seconds(duration, "The duration", zero=True)
        for tested in self._tested:
            await tested.settle()
        tickers = [t for bus in self._buses for t in engine_of(bus).worker().tickers.values()]
        coming = {ticker: ticker.schedule.after(now) for ticker in tickers}
        while (tick := min(coming.values(), default=math.inf)) <= target:
            await self._run_until(tick, timeout)
            self._clock.jump_to(tick)
            for ticker in [ticker for ticker in tickers if coming[ticker] == tick]:
                await ticker.send(tick)
                coming[ticker] = ticker.schedule.after(tick)
        await self._run_until(target, timeout)
        self._clock.jump_to(target)

    @overload
    def published(self, topic: Topic[T]) -> list[Message[T]]: ...

    @overload
    def published(self, topic: str) -> list[Message[Any]]: ...

    def published(self, topic: Topic[Any] | str) -> list[Message[Any]]:
        """What a topic has accepted so far, in order.

        An invalid payload is left as bytes, and so is one whose codec is async.
        """
        definition = engine_of(self._buses[0]).registry.resolve(topic)[0]
        decode, messages = decoder_for(definition.model, definition.codec, definition.name), []
        if inspect.iscoroutinefunction(decode):
            decode = decoder_for(bytes, None)
        for name, envelope in self._traffic.published:
            if name == definition.name:
                headers = envelope.headers
                body = keyring(self._key).readable(name, headers, envelope.body)
                message: Message[Any] = received(body, headers[wire.ID], name, headers, body)
                with contextlib.suppress(Exception):
                    message.payload = decode(body, headers)
                messages.append(message)
        return messages

    async def dead(
        self, topic: Topic[Any] | str | None = None, group: str | None = None
    ) -> list[DeadLetter]:
        """The dead letters of every group, or of one topic or group, oldest first."""
        name = topic.name if isinstance(topic, Topic) else topic
        queues = {
            (s.topic_name, s.group): bus.dead_letters(s.topic_name, s.group)
            for bus in self._buses
            for s in bus.subscriptions
            if s.group is not None and name in (None, s.topic_name) and group in (None, s.group)
        }
        if not queues and (topic or group):
            raise UnibusError(f"No subscription has the topic {name!r} and the group {group!r}.")
        entries = [entry for queue in queues.values() async for entry in queue]
        return sorted(entries, key=lambda entry: entry.failed_at)

    def _redirect(
        self, bus: Bus, folder: Path, stack: contextlib.AsyncExitStack
    ) -> EngineUnderTest:
        """Point a bus at the test's backend until the stack unwinds."""
        engine = engine_of(bus)
        if engine.is_open():
            raise UnibusError("Start the test before the application opens its bus.")
        bus.sync.close()
        own = engine.settings
        broker = {"url": self._url, "namespace": self._name, "provision": True, "resources": {}}
        broker["options"] = {n: t for n, t in own.options.items() if isinstance(t, dict)}
        blobs = own.blob_store and folder.as_uri()
        stores = {"store": f"memory://{self._name}", "blob_store": blobs}
        settings = own.model_copy(update={**broker, **stores, "encryption_keys": self._key})
        backend = Backend.choose(settings, self._clock)
        watched = WatchedBackend(backend.adapter, backend.config, self._traffic)
        # In a new namespace there is no past to start in.
        subscriptions = [
            dataclasses.replace(
                s,
                middleware=(self._assertions, *s.middleware),
                start=None,
                dedup=s.dedup and Dedup(window=s.dedup.window),
            )
            for s in bus.subscriptions
        ]
        tested = EngineUnderTest(engine, settings, watched, subscriptions, self._traffic)
        use_engine(bus, tested)
        stack.callback(use_engine, bus, engine)
        stack.callback(setattr, bus, "dependency_overrides", dict(bus.dependency_overrides))
        stack.callback(bus.sync.close)
        return tested

    async def _clean_up(self) -> None:
        await self._traffic.close()
        for name in sorted(self._traffic.topics):
            await self._buses[0].delete_topic(name)

    async def _run_until(self, limit: float, timeout: Duration) -> None:
        deadline, jumped = time.monotonic() + seconds(timeout, "timeout"), False
        for tested in self._tested:
            await tested.settle()
        for bus in self._buses:
            await engine_of(bus).worker().presence.refresh()  # Another may have paused a group.
        while True:
            # Messages that are already here should reach their batch before it is cut short.
            for _ in range(20):
                await asyncio.sleep(0)
            if self._traffic.error is not None:
                raise self._traffic.error
            busy = self._busy() or await self._relaying()
            self._assertions.check()
            due = self._clock.next_alarm()
            if not busy and (due is None or due > limit):
                return
            if time.monotonic() > deadline:
                hint = " If messages schedule others for ever, use advance()." if jumped else ""
                what = ", ".join(busy) or "retrying"
                raise UnibusError(f"Not idle after {timeout} s: {what}.{hint}")
            if not busy and due is not None:
                self._clock.jump_to(due)
                jumped = math.isinf(limit)
            else:
                # A jump that ended just short of an alarm has left its sleeper on a real timer.
                self._clock.jump_to(self._clock.now())
                await asyncio.sleep(0.001)

    async def _relaying(self) -> list[str]:
        """What is busy, given that no subscription was a moment ago."""
        changes = self._traffic.changes
        # Not imported, since it needs SQLAlchemy.
        relays = getattr(sys.modules.get("unibus.outbox.relay"), "running", {})
        for bus, tested in zip(self._buses, self._tested, strict=True):
            if (outboxes := sys.modules.get("unibus.outbox.outbox")) and bus not in relays.values():
                # The test's backend is not in their database, so here they do need a relay.
                for outbox in outboxes.direct_writers(bus, tested.real):
                    await self._stack.enter_async_context(outbox.relaying())
        for relay, bus in list(relays.items()):
            if bus in self._buses and await on_loop(relay.loop, relay.unsent()):
                return ["the outbox"]
        # A row that went during the count may have led to another.
        return ["the outbox"] if changes != self._traffic.changes else self._busy()

    def _busy(self) -> list[str]:
        """The subscriptions that have something to do without any time passing."""
        busy = []
        workers = [each for bus in self._buses for each in engine_of(bus).worker().subscribers]
        for worker in workers:
            dispatcher = worker.dispatcher
            dispatcher.steps.flush_batch()
            # What is owed may be held up on the broker by a job that waits, or by a gate.
            owed = self._traffic.due((worker.group.topic.name, worker.group.name))
            journals = filter(None, (session.journal for session in dispatcher.sessions.values()))
            owed = max(0, owed - sum(len(journal.leased()) for journal in journals))
            if dispatcher.working or (owed and not dispatcher.jobs and dispatcher.gates.fetching):
                busy.append(worker.subscription.label)
        return busy


class SyncBusTest:
    """A `BusTest` whose handlers run on another thread, and whose methods block."""

    def __init__(self, test: BusTest, loop: asyncio.AbstractEventLoop) -> None:
        self._test, self._loop = test, loop
        self.now = test.now
        self.published = test.published

    @property
    def skipped(self) -> float:
        return self._test.skipped

    def idle(self, timeout: Duration = 60) -> None:
        self._call(self._test.idle(timeout))

    def advance(self, duration: Duration, timeout: Duration = 60) -> None:
        self._call(self._test.advance(duration, timeout))

    def dead(
        self, topic: Topic[Any] | str | None = None, group: str | None = None
    ) -> list[DeadLetter]:
        return self._call(self._test.dead(topic, group))

    def _call(self, call: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()


@contextlib.contextmanager
def overrides_undone() -> Iterator[None]:
    """Give every bus its `dependency_overrides` back when the block ends."""
    before = {engine: dict(engine.overrides) for engine in engines}
    try:
        yield
    finally:
        for engine in engines:
            engine.overrides.clear()
            engine.overrides.update(before.get(engine, {}))
