"""A running bus's part in the shared state: saying that it lives, and hearing what to do."""

import asyncio
import contextlib
import functools
import importlib.metadata
import math
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence

from unibus._codec import wire
from unibus._engine.control.filters import Filters
from unibus._engine.control.gates import Gate, Gates, Pacer, from_sketch
from unibus._engine.runtime import Consumer, Runtime
from unibus._engine.state.entries import GROUP, PROVISIONAL, WORKER, Heartbeat, Role, Snapshot
from unibus._engine.state.store import Changes, needs_state
from unibus._util.logs import log
from unibus.driver import UnibusError, Unsupported, cancel_and_wait, spawn, wait_for

_HEARTBEAT = 5.0
_SLACK = 3.0
_GOODBYE_TIMEOUT = 1.5
# Brokers log every refusal, so an account without the rights asks rarely.
_WHEN_LACKING = 60.0
_WHEN_STARTING = 1.0
_TROUBLE_AFTER = 30.0
_MAX_TEXT = 500
MISSED_BEATS = 4
_WATCHERS = 3


class Peers:
    """Which other workers are alive, judged by this worker's own monotonic clock.

    A missing heartbeat counts only while this worker's own get through. Otherwise an alarm or an
    outage, which stops them all, would leave each worker believing that it is the only one.
    """

    def __init__(self, own_key: str, heartbeat: float) -> None:
        self.life = heartbeat * MISSED_BEATS
        self.live: dict[str, Heartbeat] = {}
        self.own: Heartbeat | None = None
        """This worker's entry, as the others see it."""
        self.skews: dict[str, float] = {}
        """By how many seconds each one's wall clock seems to be ahead."""
        self.rests_until = -math.inf
        """Till then this worker may leave it to others to compare clocks and remove the dead."""
        self._own_key, self._heartbeat = own_key, heartbeat
        self._heard: dict[str, tuple[Heartbeat, float]] = {}
        self._own_at = time.monotonic()
        self._in_touch_since = self._read_at = -math.inf

    @property
    def in_touch_for(self) -> float:
        """For how many more seconds it may assume that heartbeats get through."""
        return self._own_at + self.life / 2 - time.monotonic() if self.own else 0.0

    @property
    def sure(self) -> bool:
        """Whether every live worker has had the time to say so."""
        return self.in_touch_for > 0 and time.monotonic() - self._in_touch_since > self.life

    def long_dead(self) -> list[str]:
        limit = time.monotonic() - 2 * self.life
        return [key for key, (_, at) in self._heard.items() if at < limit] if self.sure else []

    def update(self, snapshot: Snapshot) -> None:
        now, beats = time.monotonic(), dict(snapshot.workers)
        if not snapshot.whole:
            # Whoever was not listened to must not be taken for dead.
            self.live, self.skews, self._heard = {}, {}, {}
            self._in_touch_since, self._read_at = now, -math.inf
            return
        self._rest(beats)
        if (own := beats.pop(self._own_key, None)) not in (None, self.own):
            if now - self._own_at > self.life / 2:
                self._in_touch_since = now
            self.own, self._own_at = own, now
        for key, beat in beats.items():
            if key not in self._heard or self._heard[key][0] != beat:
                ahead = beat.until - self.life - time.time()
                # The first read has only the writer's clock to go by.
                self._heard[key] = beat, now + (min(0, ahead) if self._read_at < 0 else 0)
                self.live[key] = beat
                self.skews[key] = ahead if now - self._read_at < self.life / 2 else 0.0
        self._read_at = now
        for key, (_, at) in list(self._heard.items()) if self.sure else ():
            if key not in beats or now - at > self.life:
                self.live.pop(key, None)
                self.skews.pop(key, None)
            if key not in beats:
                del self._heard[key]

    def _rest(self, beats: dict[str, Heartbeat]) -> None:
        """The first few by key watch the others. If all did, the cost would be their square."""
        now, self.rests_until = time.time(), -math.inf
        rank = sum(key < self._own_key and beat.until > now for key, beat in beats.items())
        if rank >= _WATCHERS and self._own_key in beats:
            # The next in line look again soonest, and all together at a rate that has a bound.
            self.rests_until = time.monotonic() + self._heartbeat * min(rank**2, 12 * len(beats))


class _Shut(Gate):
    fetching = whole_batches = False

    def opens_at(self, ahead: int) -> float:
        return math.inf


class Controls:
    """What the shared state tells one subscription to do."""

    def __init__(
        self, consumer: Consumer, gates: Gates, filters: Filters, finished: Callable[[], int]
    ) -> None:
        runtime, subscription, _, _ = consumer
        self.label = subscription.label
        self.filters = filters
        self.rate = rate = subscription.rate
        self.pacer = Pacer(rate, runtime.clock) if rate and not subscription.per else None
        self.joined = False
        """The group has been found on the broker."""
        self.informed = False
        """The state has been read, or this deployment is known to have none."""
        self.awaited = False
        """Another worker may still skip what this one wants, as it has not heard of it yet."""
        self.last_tick = 0.0
        """Of a schedule: the latest that this worker knows to be finished."""
        self._conditions = runtime.conditions
        self._gates = gates
        self._finished = finished
        self._counted: tuple[float, int] | None = None
        self._pause, self._unread = _Shut(), _Shut()
        if self.pacer is not None:
            gates.add(self.pacer)

    def hold(self) -> None:
        """Start nothing until `release`, since the group may be paused."""
        self.filters.sure_until = -math.inf
        self._gates.add(self._unread)

    def release(self) -> None:
        if self.informed:
            self._gates.remove(self._unread)

    def do_without(self) -> None:
        """This deployment has no state, so it has no pause and no other filter."""
        if not self.informed:
            self.informed, self.filters.sure_until = True, math.inf

    def role(self) -> Role:
        demand = self.pacer.demand() if self.pacer else 0.0
        wants, knows, tick = self.filters.own, sorted(self.filters.others), self.last_tick
        tenants = self._gates.sketch()
        return Role(wants=wants, knows=knows, demand=demand, tenants=tenants, last_tick=tick)

    def throughput(self, now: float) -> float | None:
        """Messages finished in a second, since the previous call."""
        before, self._counted = self._counted, (now, self._finished())
        if before is None or now <= before[0]:
            return None
        return round((self._counted[1] - before[1]) / (now - before[0]), 3)

    def settles(self, snapshot: Snapshot) -> dict[str, str | None]:
        """A topic that has had a message keeps its settings."""
        key = PROVISIONAL + self.label.partition("/")[0]
        return {key: None} if key in snapshot.entries and self._finished() else {}

    def needs_workers(self, snapshot: Snapshot) -> bool:
        """Whether heartbeats matter: to a rate, a schedule, or a group with several filters."""
        alone = self.filters.recorded(snapshot) and len(snapshot.filters[self.label]) == 1
        return bool(self.rate or self.awaited or self.label in snapshot.schedules or not alone)

    def apply(self, snapshot: Snapshot, peers: Peers, sure_until: float) -> None:
        label, wants = self.label, self.filters.own
        roles = [beat.roles[label] for beat in peers.live.values() if label in beat.roles]
        self.filters.learn(snapshot, (role.wants for role in roles), sure_until)
        self.awaited = not self.filters.recorded(snapshot) or any(
            role.wants.selective and role.wants != wants and wants.digest() not in role.knows
            for role in roles
        )
        own = peers.own and peers.own.roles.get(label)
        if self.pacer is not None:
            demands = [role.demand for role in roles]
            if self.pacer.divide(own.demand if own else None, demands, peers.in_touch_for):
                self._gates.changed()
        elif self.rate:
            self._gates.sketches = [from_sketch(r.tenants if r else "") for r in (own, *roles)]
        self.last_tick = max(self.last_tick, snapshot.last_tick(label))
        if snapshot.paused(label):
            self._gates.add(self._pause)
            text = f'The group is paused, until "unibus resume {label.replace("/", " ")}".'
            self._conditions.show(label, "paused", text)
        else:
            self._gates.remove(self._pause)
            if self._conditions.hide(label, "paused"):
                log.info("%s is resumed.", label)
        self.informed = True

    def close(self) -> None:
        self._conditions.hide(self.label, "paused")


class Presence:
    """One task for all of a bus's durable subscriptions.

    None of them starts a handler before the state has been read. After that, what was read last
    stands for as long as it cannot be read again.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = store = runtime.state
        self._controls: list[Controls] = []
        self._key = WORKER + wire.new_id()
        self._interval = store.port.interval if store.port else math.inf
        self._write_interval = store.port.write_interval if store.port else math.inf
        self._heartbeat = max(_HEARTBEAT, self._write_interval)
        self._trusted_for = 2 * self._interval + _SLACK
        """How long a read of the filters holds, and so how long a new one takes to count."""
        self._peers = Peers(self._key, self._heartbeat)
        self._said: Heartbeat | None = None
        self._said_at = self._write_after = -math.inf
        self._tried = False
        """Since the latest start, this worker has tried to write."""
        self._news = asyncio.Event()
        self._heard = asyncio.Event()
        self._lacking: Unsupported | None = None
        self._error: UnibusError | None = None
        self._unread = runtime.conditions.fault("shared state", "Reading the shared state")
        self._task: asyncio.Task[None] | None = None

    def begin(self, started: Sequence[Controls]) -> None:
        """Call it before these subscriptions start, and `announce` afterwards."""
        if not started:
            return
        if self._store.port is None:
            self._lacking = self._store.no_port()
            self._refuse_rates(started)
            return
        if self._task is None:
            self._peers, self._store.on_read = Peers(self._key, self._heartbeat), self._apply
            self._task = spawn(self._keep())
        for controls in started:
            controls.hold()
        self._controls += started
        self._write_after, self._tried, self._lacking = -math.inf, False, None
        if self._age() < self._interval and self._store.snapshot.whole:
            self._apply()
        self._news.set()

    async def announce(self, started: Sequence[Controls]) -> None:
        """Return once the state has been tried, and other workers know of a new filter.

        Neither is waited for long. Raises `Unsupported` for a rate that cannot be shared.
        """
        if self._task is None or not started:
            return
        await self._until(lambda: self._tried)
        self._refuse_rates(started)
        for controls in started:
            controls.release()
        self._report_unread()
        # By then every other worker has either read the state or stopped skipping messages.
        await self._until(lambda: bool(self._lacking) or not any(c.awaited for c in started))

    async def refresh(self) -> None:
        """Hear of changes now, and not at the next exchange."""
        if self._task is not None and self._store.snapshot.declared:
            with contextlib.suppress(UnibusError):
                await self._store.exchange()

    async def say(self, others: Callable[[], Changes]) -> None:
        """Try once to write the heartbeat now, with other changes."""
        await self._store.exchange(lambda: {**others(), **self._beat(self._describe())})

    async def leave(self, stopped: Sequence[Controls]) -> None:
        """With the last of its subscriptions, this worker is gone."""
        self._controls = [controls for controls in self._controls if controls not in stopped]
        if self._task is None or self._controls:
            return
        task, said, self._task, self._said = self._task, self._said, None, None
        await cancel_and_wait([task])
        self._unread.drop()
        for cause in ("state", "clock"):
            self._runtime.conditions.hide("connection", cause)
        if said and self._store.snapshot.declared and self._runtime.connection.up.is_set():
            with contextlib.suppress(UnibusError, TimeoutError):  # The entry expires as well.
                async with asyncio.timeout(_GOODBYE_TIMEOUT):
                    await self._store.exchange(lambda: {self._key: None}, lambda _: True)

    def _age(self) -> float:
        return time.monotonic() - self._store.read_at

    async def _until(self, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._trusted_for
        while not done() and time.monotonic() < deadline:
            self._heard.clear()
            await wait_for(self._heard, deadline - time.monotonic())

    def _refuse_rates(self, started: Sequence[Controls]) -> None:
        for controls in started:
            if self._lacking and controls.rate:
                raise needs_state(f"The rate of {controls.label}", self._lacking)

    def _apply(self) -> None:
        # A broker that is starting may deny that the state exists, which must not end a pause.
        if not self._store.snapshot.declared:
            return
        self._peers.update(self._store.snapshot)
        sure_until = self._store.read_at + self._trusted_for
        for controls in self._controls:
            controls.apply(self._store.snapshot, self._peers, sure_until)
            if controls.rate is None:
                controls.release()
        self._check_clocks()
        self._heard.set()

    async def _keep(self) -> None:
        while True:
            await self._runtime.connection.up.wait()
            self._news.clear()
            # Reading may work where writing does not, and a pause needs no more.
            if not self._tried and self._age() >= self._interval:
                await self._exchange(dict)
            began = time.monotonic()
            worked = await self._exchange(functools.partial(self._changes, began))
            wait = self._wait()
            if not worked and self._said_at >= began:
                refused = self._lacking and not self._peers.own
                # Every other exchange only reads, so that a pause is heard all the same.
                self._said_at = -math.inf
                self._write_after = time.monotonic() + (_WHEN_LACKING if refused else 1.5 * wait)
            if not self._news.is_set():
                self._tried = True
                for controls in self._controls:
                    if not (self._lacking and controls.rate):
                        controls.release()
                self._report_unread()
                self._heard.set()
            await wait_for(self._news, wait)

    def _wait(self) -> float:
        """Seconds until the next exchange."""
        snapshot = self._store.snapshot
        if self._lacking:
            # One that has worked is likely to work again soon, as when a disk comes back.
            wait = max(self._interval, self._age() / 10) if snapshot.declared else math.inf
            return min(wait, _WHEN_LACKING)
        refused = self._write_after > time.monotonic() + self._interval
        starting = not (refused or all(c.filters.recorded(snapshot) for c in self._controls))
        return min(self._interval, _WHEN_STARTING) if starting else self._interval

    def _enough(self, snapshot: Snapshot) -> bool:
        """Whether this worker can do without the others' heartbeats."""
        resting = time.monotonic() < self._peers.rests_until
        return resting and not any(controls.needs_workers(snapshot) for controls in self._controls)

    async def _exchange(self, changes: Callable[[], Changes]) -> bool:
        enough = self._enough if self._enough(self._store.snapshot) else None
        try:
            await self._store.exchange(changes, enough)
        except UnibusError as error:
            log.debug("Cannot use the shared state. %s", error)
            self._error, self._lacking = error, error if isinstance(error, Unsupported) else None
            for controls in self._controls if self._lacking else ():
                controls.do_without()
            if self._store.snapshot.declared and self._age() > _TROUBLE_AFTER:
                text = f"Cannot read the shared state, so no pause begins or ends. {error}"
                self._runtime.conditions.show("connection", "state", text)
            return False
        self._error = self._lacking = None
        self._runtime.conditions.hide("connection", "state")
        return True

    def _report_unread(self) -> None:
        if all(controls.informed for controls in self._controls):
            self._unread.clear()
        else:
            why = self._error or "It has not answered."
            self._unread.report(UnibusError(f"No handler starts, in case of a pause. {why}"))

    def _check_clocks(self) -> None:
        skews = self._peers.skews
        key = max(skews, key=lambda key: abs(skews[key]), default=None)
        if key is None or abs(skews[key]) < self._peers.life + _TROUBLE_AFTER / 3:
            self._runtime.conditions.hide("connection", "clock")
            return
        text = (
            f"This worker's clock is {abs(skews[key]):,.0f} s "
            f"{'behind' if skews[key] > 0 else 'ahead of'} that of one on "
            f"{self._peers.live[key].host[:100]}, so delays, retries and ttls are off by as much."
        )
        self._runtime.conditions.show("connection", "clock", text)

    def _changes(self, now: float) -> Changes:
        """Nothing, unless there is news or a heartbeat is due."""
        snapshot, lasting = self._store.snapshot, dict[str, str | None]()
        if now < self._write_after or not self._controls:
            return {}
        if snapshot.declared and self._age() < self._trusted_for:
            for controls in self._controls:
                lasting |= controls.filters.changes(snapshot, sure_of_workers=self._peers.sure)
                lasting |= controls.settles(snapshot)
                if controls.joined and GROUP + controls.label not in snapshot.entries:
                    lasting[GROUP + controls.label] = "{}"
        own, rested = self._describe(), now - self._said_at
        news = own != self._said or (snapshot.whole and self._key not in snapshot.entries)
        interval = self._write_interval if news else self._heartbeat
        if self._tried and not lasting and rested < interval:
            return {}
        return {**dict.fromkeys(self._peers.long_dead()), **lasting, **self._beat(own)}

    def _beat(self, own: Heartbeat) -> Changes:
        self._said, self._said_at = own, time.monotonic()
        # These change all the time, so they are no news, and go with what is written anyway.
        until = round(time.time() + self._peers.life, 1)
        throughput = {each.label: each.throughput(self._said_at) for each in self._controls}
        entry = own.model_copy(update={"until": until, "throughput": throughput})
        return {self._key: entry.model_dump_json(exclude_defaults=True)}

    def _describe(self) -> Heartbeat:
        # Only what is known already: asking would cost requests, and could hang.
        conditions = self._runtime.conditions
        return Heartbeat(
            host=socket.gethostname(),
            pid=os.getpid(),
            version=_version(),
            roles={controls.label: controls.role() for controls in self._controls},
            reasons=_clipped(conditions.reasons()),
            warnings=_clipped(conditions.warnings()),
        )


def _clipped(texts: Mapping[str, str]) -> dict[str, str]:
    return {
        subject: text[:_MAX_TEXT].encode(errors="backslashreplace").decode()
        for subject, text in texts.items()
    }


@functools.cache
def _version() -> str:
    try:
        return importlib.metadata.version("unibus")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
