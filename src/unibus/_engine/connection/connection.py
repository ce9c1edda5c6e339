"""The connection to the broker: opened within a deadline, then watched and mended for ever."""

import asyncio
import contextlib
import dataclasses
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from pydantic import SecretStr

from unibus._engine.conditions import Conditions
from unibus._engine.connection.backend import Backend
from unibus._engine.keys import journal
from unibus._util.faults import Backoff
from unibus._util.text import describe_error
from unibus.driver import Capabilities, GroupSpec, KeyAside, Stats, uninterrupted
from unibus.driver.tasks import cancel_and_wait, spawn, wait_for
from unibus.errors import BrokerError, Busy, Disconnected, NotOpen, UnibusError, Unsupported

T = TypeVar("T")

OPERATION_TIMEOUT = 60.0
"""For one declaration, deletion or page of dead letters, once the broker is reachable."""

_CHECK_INTERVAL = 2.0
_CHECK_TIMEOUT = 5.0
_SILENT_CHECKS = 2
_OPEN_TIMEOUT = 30.0
_CLOSE_TIMEOUT = 3.0
_CROWD = 50
_SLOW_COUNT = 0.5
_TICK = 0.25
RECENT = 10.0
"""For how many seconds it remembers."""


class Connection:
    """Owns the transport."""

    label: str | None = None
    """The broker's, if the bus has several."""

    def __init__(
        self, backend: Backend, timeout: float, conditions: Conditions, subject: str = "connection"
    ) -> None:
        self.backend = backend
        self.capabilities = backend.adapter.capabilities
        self.transport = backend.transport(conditions)
        self.conditions, self.subject = conditions, subject
        self.fault = conditions.fault(subject, f"The connection to {backend.config.url}")
        self.up = asyncio.Event()
        self.on_reset: set[Callable[[UnibusError], None]] = set()
        """Called when the transport is torn down, and every delivery with it."""
        self._loop = asyncio.get_running_loop()
        self.connect_timeout = timeout
        self._suspect = asyncio.Event()
        self._lag = LoopLag(self._loop)
        self._calls = 0
        self._aside: dict[tuple[str, str], tuple[float, Stats]] = {}
        """The counts of journals that were slow to read, each with the end of its life."""
        self._watcher: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Connect, trying again until the connect timeout unless that cannot help."""
        backoff, reason = Backoff(), "no answer"
        self._lag.start()
        try:
            async with asyncio.timeout(self.connect_timeout):
                while True:
                    try:
                        await self.once(self.transport.open, _OPEN_TIMEOUT)
                        break
                    except (Disconnected, Busy) as error:
                        reason = str(error).rstrip(".")
                    await backoff.wait()
        except BaseException as error:
            excuse = self.own_fault(self.connect_timeout) if reason == "no answer" else ""
            self._lag.stop()
            await uninterrupted(self.close_transport())
            if not isinstance(error, TimeoutError):
                raise
            raise Disconnected(
                f"Cannot connect to {self.backend.config.url} within "
                f"{self.connect_timeout:g} s: {reason}.{excuse}"
            ) from None
        self._suspect.clear()
        self.up.set()
        self._watcher = spawn(self._watch())

    async def close(self) -> None:
        watcher, self._watcher = self._watcher, None
        self._lag.stop()
        await cancel_and_wait([watcher])
        await self.close_transport()

    @property
    def brokers(self) -> "Sequence[Connection]":
        """Itself, or one for each of several URLs."""
        return getattr(self.transport, "members", [self])

    async def keys_aside(self, group: GroupSpec) -> list[tuple[int | None, KeyAside]]:
        """One broker's, each with its partition if it is in a journal. For `call` or `once`."""
        way = self.capabilities.keys_aside if group.topic.ordered else None
        if way != "journal":
            return [(None, key) for key in await self.transport.keys_aside(group)] if way else []
        spools = journal.spools(self.transport, group)
        return [(tip.partition, key) async for tip, spool in spools for key in spool.listed()]

    async def stats(self, group: GroupSpec) -> Stats:
        """The transport's, with what is in the group's journal. For `call` or `once`."""
        stats, name = await self.transport.stats(group), (group.topic.name, group.name)
        if not group.topic.ordered or self.capabilities.keys_aside != "journal":
            return stats
        until, aside = self._aside.get(name, (0.0, Stats()))
        if (began := self._loop.time()) >= until:
            aside = await journal.count(self.transport, group, self.backend.config.clock.now())
            if (took := self._loop.time() - began) > _SLOW_COUNT and (aside.ready or aside.delayed):
                self._aside[name] = began + took * 10, aside
        return journal.added(stats, aside)

    def max_message_bytes(self) -> int:
        return self.transport.max_message_bytes or self.capabilities.max_message_bytes

    def require(self, request: str, has: Callable[[Capabilities], bool]) -> None:
        """Raise `Unsupported` unless the backend, and this server of it, has what is asked."""
        self.backend.require(request, has)
        for flag, reason in self.transport.lacks.items():
            without: dict[str, Any] = {flag: False}
            if not has(dataclasses.replace(self.capabilities, **without)):
                raise Unsupported(f"{request}, which this server does not support. {reason}")

    def translate(self, error: Exception) -> UnibusError:
        """Make an adapter's exception one of ours, and look into it if the connection is down."""
        if isinstance(error, Disconnected):
            self._suspect.set()
            # An adapter has timeouts of its own.
            if type(error) is Disconnected and (excuse := self.own_fault()):
                return Disconnected(str(error).removesuffix(excuse) + excuse)
        if isinstance(error, UnibusError):
            return error
        config, text = self.backend.config, describe_error(error)
        secrets = [v.get_secret_value() for _, v in config.options if isinstance(v, SecretStr)]
        for secret in (*secrets, config.url.password or config.url.username):
            text = text.replace(secret, "***") if secret else text
        self._suspect.set()
        return BrokerError(text).with_traceback(error.__traceback__)

    async def once(
        self, call: Callable[[], Awaitable[T]], timeout: float | None = OPERATION_TIMEOUT
    ) -> T:
        """Call the adapter once. Raises only `UnibusError`."""
        deadline = asyncio.timeout(timeout)
        self._calls = calls = self._calls + 1
        try:
            async with deadline:
                return await call()
        except Exception as error:
            if timeout is None or not deadline.expired():
                raise self.translate(error) from None
            excuse = self.own_fault(timeout)
            if not excuse and (calls := max(calls, self._calls)) >= _CROWD:
                excuse = (
                    f" This process had {calls} calls under way at once, which may be too many: "
                    "divide its subscriptions among several."
                )
            raise _Silent(f"The broker did not answer within {timeout:g} s.{excuse}") from None
        finally:
            self._calls -= 1

    def own_fault(self, waited: float = RECENT) -> str:
        """A sentence to add to a timeout's error, if this process was too slow itself."""
        span = min(waited, RECENT)
        if self._lag.within(span) < span / 4:
            return ""
        return (
            " This process was too slow itself, so the broker may be well: its event loop was "
            "blocked or short of CPU. Look for a handler that blocks, or add processes."
        )

    async def call(
        self, call: Callable[[], Awaitable[T]], timeout: float | None = OPERATION_TIMEOUT
    ) -> T:
        """Make a call that is safe to repeat, riding out an outage up to the connect timeout."""
        loop, backoff = self._loop, Backoff()
        deadline = loop.time() + self.connect_timeout
        while True:
            if self._watcher is None:
                raise NotOpen("The bus has closed.")
            if not (self.up.is_set() or await wait_for(self.up, deadline - loop.time())):
                raise Disconnected(self.fault.reason)
            try:
                return await self.once(call, timeout)
            except (Disconnected, Busy):
                if loop.time() >= deadline:
                    raise
            await backoff.wait()

    async def probe(self) -> bool:
        """Bring `fault` up to date, and say whether the broker answers."""
        try:
            if self.up.is_set():
                await self.once(self.transport.check, _CHECK_TIMEOUT)
        except UnibusError as error:
            self.fault.report(error)
            return False
        if self.up.is_set():
            self.fault.clear()
        return self.up.is_set()

    async def _watch(self) -> None:
        silent = 0
        while True:
            suspect = await wait_for(self._suspect, _CHECK_INTERVAL)
            try:
                if suspect:
                    # A transport may have several connections, and `check` proves only one.
                    await self.once(self.transport.open, _CHECK_TIMEOUT)
                    self._suspect.clear()
                await self.once(self.transport.check, _CHECK_TIMEOUT)
            except _Silent as error:
                # One miss may be this process's own fault, such as a blocked event loop.
                self.fault.report(error)
                silent += 1
                if silent < _SILENT_CHECKS:
                    continue
                await self._reconnect(error, reset=True)
            except Busy as error:
                self.fault.report(error)
                self._suspect.clear()
            except UnibusError as error:
                await self._reconnect(error, reset=False)
            else:
                self.fault.clear()
            silent = 0

    async def _reconnect(self, error: UnibusError, *, reset: bool) -> None:
        self.up.clear()
        self.fault.report(error)
        backoff = Backoff()
        while True:
            if reset:
                for callback in list(self.on_reset):
                    callback(error)
                await self.close_transport()
            await backoff.wait()
            try:
                await self.once(self.transport.open, _OPEN_TIMEOUT)
                with contextlib.suppress(Busy):
                    await self.once(self.transport.check, _CHECK_TIMEOUT)
                break
            except UnibusError as failure:
                error, reset = failure, isinstance(failure, _Silent)
                self.fault.report(error)
        self._suspect.clear()
        self.fault.clear()
        self.up.set()

    async def close_transport(self) -> None:
        with contextlib.suppress(UnibusError):
            await self.once(self.transport.close, _CLOSE_TIMEOUT)


class _Silent(Disconnected):
    """A call outlasted its deadline."""


class LoopLag:
    """Measures how late the event loop runs a timer."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._timer: asyncio.TimerHandle | None = None
        self._due = 0.0
        self._ticks: deque[tuple[float, float]] = deque(maxlen=round(RECENT / _TICK))
        """When each was due, and when it ran."""

    def start(self) -> None:
        # Not the loop's time: uvloop's stands still while a handler blocks.
        now = time.monotonic()
        if self._timer is not None:
            self._timer.cancel()
            self._ticks.append((self._due, now))
        self._due, self._timer = now + _TICK, self._loop.call_later(_TICK, self.start)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def within(self, span: float) -> float:
        """For how many of the last `span` seconds a timer was overdue."""
        now = time.monotonic()
        ticks = [*self._ticks, (self._due, now)] if self._timer else []
        return sum(max(0.0, ran - max(due, now - span)) for due, ran in ticks)
