"""Running a schedule, with no leader. docs/architecture.md says how."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable

from unibus._api.message import Outgoing
from unibus._api.schedule import KEY, Schedule
from unibus._codec import wire
from unibus._engine.consume.holds import DONE
from unibus._engine.consume.subscriber import Subscriber
from unibus._engine.control.presence import Presence
from unibus._engine.publish.envelopes import to_envelope
from unibus._engine.state.entries import SCHEDULE, ScheduleRecord
from unibus._engine.state.store import Changes, needs_state
from unibus._engine.steps.attempt import Attempt, Outcome, Skip
from unibus._util.faults import Backoff
from unibus.driver import Envelope, UnibusError, Unsupported, digest

# RabbitMQ keeps every write of a lasting entry, so in between the heartbeats carry the last tick.
_SAVE_EVERY = 12 * 3600.0
_SAVE_TIMEOUT = 10.0
_LONGEST_SILENCE = 3600.0
# Beyond the lease, which is how long a dead worker can keep a tick from the others.
_ON_TIME = 60.0


class Ticker:
    """One worker's part in one schedule. It puts itself around a subscriber's steps."""

    def __init__(self, schedule: Schedule, subscriber: Subscriber, presence: Presence) -> None:
        runtime, self._subscription, _, group = subscriber.dispatcher.consumer
        self.schedule, self._runtime, self._presence = schedule, runtime, presence
        self._topic = group.topic
        self._controls, self._label = subscriber.controls, subscriber.subscription.label
        self._record = ScheduleRecord(when=schedule.when, tz=schedule.tz, since=runtime.clock.now())
        self._due = self._missed = 0.0
        """The latest tick that may run, and the latest that fell before this worker's start."""
        self._sent = 0.0, 0.0
        """The first and the last tick that it has sent since the schedule last moved on."""
        self._running = "", 0.0
        """The id of the copy that ran last, and the tick that it ran as."""
        steps = subscriber.dispatcher.steps
        self._inner, steps.run, steps.died = steps.run, self._step, self._finish

    async def start(self) -> None:
        """Find where the schedule stands. Call it before the subscriber starts."""
        state, call, own = self._runtime.state, self._runtime.connection.call, self._record
        try:
            found = (await call(state.exchange)).schedules.get(self._label)
            if found is not None and (found.when, found.tz) == (own.when, own.tz):
                self._record = found
            else:  # A new schedule has missed nothing, and neither has a changed one.
                await call(lambda: state.exchange(lambda: self._entry(own)))
        except Unsupported as error:
            raise needs_state(f'The schedule "{self._subscription.group}"', error) from None
        self._missed = self.schedule.latest(own.since, self._record.since)
        self._due = self._missed if self.schedule.missed == "latest" else 0.0

    async def keep_time(self) -> None:
        """Send each tick, until cancelled."""
        clock, since = self._runtime.clock, max(self._record.since, self._missed)
        await self.send(self._due)
        while True:
            await clock.sleep_until(tick := self.schedule.after(since))
            await self.send(since := max(tick, self.schedule.latest(clock.now(), since)))

    async def send(self, tick: float) -> None:
        """Say that a tick is due. Waits through an outage of any length."""
        self._due, (first, last) = tick, self._sent
        stands_still = self._controls.last_tick < first
        # A copy that waits will run as the latest tick. More go out ever more rarely, in case it
        # was lost, so that a pause or a slow handler builds no backlog.
        too_soon = stands_still and tick - last < min(last - first, _LONGEST_SILENCE)
        if not (too_soon or self._is_over(tick)):
            self._sent = first if stands_still else tick, tick
            await self._insist("Sending a tick", lambda: self._publish(self._envelope(tick)))

    def _envelope(self, tick: float) -> Envelope:
        settings, topic = self._runtime.settings, self._subscription.definition({})
        # With one token for all workers' copies, a broker that can drops them itself.
        token = digest(settings.namespace, self._label, repr(tick), length=32)
        item = Outgoing(self.schedule.local(tick), key=KEY, id=token)
        envelope = to_envelope(topic, settings.source, item, self._runtime.clock)
        envelope.headers[wire.TICK] = wire.format_time(tick)
        envelope.token, envelope.partition = token, 0
        return envelope

    async def _publish(self, envelope: Envelope) -> None:
        for error in filter(None, await self._runtime.publisher.send(self._topic, [envelope])):
            raise error

    def _is_over(self, tick: float) -> bool:
        return tick <= (self._controls.last_tick or self._record.since)

    def _tick_of(self, attempt: Attempt) -> float | None:
        """None for what an operator has sent or redriven, which always runs."""
        sent = wire.parse_time(attempt.headers.get(wire.TICK))
        if sent is None or wire.REDRIVE in attempt.headers:
            return None
        return self._running[1] if self._running[0] == attempt.id else round(sent.timestamp(), 3)

    async def _step(self, attempt: Attempt) -> Outcome:
        if (tick := self._tick_of(attempt)) is None:
            if asked := wire.parse_time(attempt.body[1:-1].decode(errors="replace")):
                attempt.body = self._envelope(asked.timestamp()).body  # In the schedule's zone.
            return await self._inner(attempt)
        is_retry = attempt.number > 1 or attempt.waiting_since("later") is not None
        tick = tick if is_retry else max(tick, self._due)
        if not self._is_over(tick):  # Another worker may have finished it a moment ago.
            await self._insist("Reading the last tick", self._runtime.state.exchange)
        if self._is_over(tick):
            return DONE
        late = self._runtime.clock.now() - tick > self._subscription.lease + _ON_TIME
        if self.schedule.missed == "skip" and not is_retry and (late or tick < self._missed):
            self._sent = 0.0, 0.0  # No copy may be left waiting.
            return Skip("missed", 'A tick could not start on time, and missed="skip" drops it.')
        self._running, attempt.body = (attempt.id, tick), self._envelope(tick).body
        outcome = await self._inner(attempt)
        if outcome is None and attempt.completed:
            await self._finish(attempt)
        return outcome

    async def _finish(self, attempt: Attempt) -> None:
        """A tick has succeeded or is a dead letter, so its other copies must not run."""
        if (tick := self._tick_of(attempt)) is not None:
            self._controls.last_tick = max(tick, self._controls.last_tick)
            await self._insist("Recording a tick", lambda: self._presence.say(self._unsaved))

    async def save(self) -> None:
        """Record the last tick for good, since this worker's heartbeat is about to go."""
        state, connection = self._runtime.state, self._runtime.connection
        with contextlib.suppress(UnibusError, TimeoutError):
            async with asyncio.timeout(_SAVE_TIMEOUT if connection.up.is_set() else 0):
                # A schedule that has been deleted stays so.
                if self._label in (await connection.call(state.exchange)).schedules:
                    await connection.call(lambda: state.exchange(lambda: self._unsaved(0)))

    def _unsaved(self, allowed: float = _SAVE_EVERY) -> Changes:
        """The entry, if it is behind by more than so many seconds. It keeps the newest line."""
        found = self._runtime.state.snapshot.schedules.get(self._label)
        current = found and self._controls.last_tick - found.last_tick <= allowed
        return {} if current else self._entry(found or self._record)

    def _entry(self, record: ScheduleRecord) -> Changes:
        record = record.model_copy(update={"last_tick": self._controls.last_tick})
        return {SCHEDULE + self._label: record.model_dump_json()}

    async def _insist(self, what: str, call: Callable[[], Awaitable[object]]) -> None:
        fault, backoff = self._runtime.conditions.fault(self._label, what), Backoff()
        try:
            while True:
                try:
                    await self._runtime.connection.call(call)
                    return fault.clear()
                except UnibusError as error:
                    fault.report(error)
                await backoff.wait()
        finally:
            fault.drop()
