"""What a subscription looks at from time to time: long calls, keys, backlog and dead letters."""

import asyncio
import contextlib
import dataclasses
import math
import random
import time
from collections.abc import Iterable, Mapping

from unibus._api.dead_letter import read_entry
from unibus._codec import wire
from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.consume.holds import Lanes
from unibus._engine.consume.job import Job
from unibus._engine.keys.notes import DEAD, Note
from unibus._engine.runtime import Runtime
from unibus._util.text import describe_error
from unibus.driver import Browser, Delivery, Envelope, GroupSpec, SideQueue, Stats, uninterrupted
from unibus.errors import UnibusError

STUCK_AFTER = 5.0
_NAMED = 5
_TROUBLE = ("retry", "later", "worker", "blob", "codec", "key", "store")
_COUNT_INTERVAL = 15.0
_LOOK_INTERVAL = 1.0
NEAR_RETENTION = 0.75
"""The share of its retention at which a backlog's age is warned of."""
RENEW_INTERVAL = 86_400.0
"""Also the age from which an entry is renewed. Far below any ceiling, to outlast idle days."""
RENEW_SOON = 600.0
_PAGE = 10
_LOW_CEILING = 365 * 86_400.0


async def monitor(runtime: Runtime, dispatcher: Dispatcher) -> None:
    """Runs until cancelled."""
    async with asyncio.TaskGroup() as tasks:
        if not dispatcher.group.temporary:
            tasks.create_task(_watch_backlog(runtime, dispatcher))
            tasks.create_task(keep_renewing(runtime, dispatcher.group))
        if dispatcher.lanes is not None:
            tasks.create_task(_watch_keys(runtime, dispatcher, dispatcher.lanes))
        while True:
            await asyncio.sleep(min(dispatcher.subscription.max_lease / 10, 10.0))
            dispatcher.expire()


async def _watch_backlog(runtime: Runtime, dispatcher: Dispatcher) -> None:
    """Warn before retention removes it. The broker is asked for metrics, or if a job is old."""
    telemetry, connection, group = runtime.telemetry, runtime.connection, dispatcher.group
    label, retention = dispatcher.subscription.label, group.topic.retention
    interval, counted_at = min(_COUNT_INTERVAL, retention / 10), -math.inf
    with telemetry.backlog(group.topic.name, group.name) as report:
        while True:
            if time.monotonic() - counted_at >= interval:
                held = _oldest_age(dispatcher.jobs, runtime.clock.now())
                stats = Stats(oldest_age=held)
                if telemetry.metering or (held or 0) > retention / 2:
                    counted_at = time.monotonic()
                    # A gap in the graph is truer than an old value.
                    with contextlib.suppress(UnibusError):
                        stats = await connection.once(lambda: connection.stats(group))
                    if stats.oldest_age is None:
                        stats = dataclasses.replace(stats, oldest_age=held)
                    report(stats)
                if (age := stats.oldest_age or 0) > retention * NEAR_RETENTION:
                    text = (
                        f"Its oldest waiting message is {age:,.0f} s old, and the topic keeps "
                        f"messages for {retention:,.0f} s. Add workers, or they will be lost."
                    )
                    runtime.conditions.show(label, "retention", text)
                else:
                    runtime.conditions.hide(label, "retention")
            await asyncio.sleep(min(_LOOK_INTERVAL, interval))


def _oldest_age(jobs: Iterable[Job], now: float) -> float | None:
    """By its own headers, the age of the message that this worker has held for longest."""
    for job in jobs:
        headers = job.attempt.headers
        since = wire.parse_time(headers.get(wire.NOT_BEFORE) or headers.get(wire.TIME))
        # A redrive keeps the time of its first publish.
        if since is not None and (wire.REDRIVE not in headers or wire.NOT_BEFORE in headers):
            return max(0.0, now - since.timestamp())
    return None


async def _watch_keys(runtime: Runtime, dispatcher: Dispatcher, lanes: Lanes) -> None:
    """Name the keys that are in trouble, whether they are set aside or wait in this worker."""
    label, shared = dispatcher.subscription.label, runtime.connection.transport.shared_state
    try:
        while True:
            began = time.monotonic()
            with contextlib.suppress(UnibusError):
                notes = [job.note for lane in lanes if (job := lane[0]).note is not None]
                for session in list(dispatcher.sessions.values()):
                    notes += (Note.parse(key.note) for key in await session.keys_aside())
                old = runtime.clock.now() - STUCK_AFTER
                by_key = {note.headers.get(wire.KEY, ""): note for note in notes}
                held = {key: note for key, note in by_key.items() if note.reason == DEAD}
                stuck = {k: n for k, n in by_key.items() if n.reason in _TROUBLE and n.since < old}
                for cause, found, text in (
                    ("held keys", held, "Held until a dead letter is redriven or purged"),
                    ("stuck keys", stuck, "Stuck on a message that keeps failing or waiting"),
                ):
                    if found:
                        runtime.conditions.show(label, cause, f"{text}: {_listed(found)}.")
                    else:
                        runtime.conditions.hide(label, cause)
            pause = max(shared.interval if shared else _LOOK_INTERVAL, _LOOK_INTERVAL)
            await asyncio.sleep(max(pause, min(100 * (time.monotonic() - began), _COUNT_INTERVAL)))
    finally:
        runtime.conditions.hide(label, "stuck keys")
        runtime.conditions.hide(label, "held keys")


def _listed(notes: Mapping[str, Note]) -> str:
    def one(key: str) -> str:
        headers = notes[key].headers
        id, attempt = headers.get(wire.ID, "")[:100], wire.attempt(headers)
        return f"key {key[:100]!r} (message {id!r}, attempt {attempt})"

    oldest = sorted(notes, key=lambda key: notes[key].since)[:_NAMED]
    more = f" and {len(notes) - _NAMED:,} more" if len(notes) > _NAMED else ""
    return ", ".join(map(one, oldest)) + more


async def keep_renewing(runtime: Runtime, group: GroupSpec) -> None:
    """Keep dead letters where the broker, or the blob store, removes things by age."""
    ceiling = runtime.connection.capabilities.max_retention or _LOW_CEILING
    resend = ceiling < min(group.dead_retention, _LOW_CEILING)
    label, pause = f"{group.topic.name}/{group.name}", RENEW_SOON
    while resend or runtime.blobs is not None:
        # Varied, so that workers that start together do not queue for the lock.
        await asyncio.sleep(random.uniform(pause / 2, pause))
        try:
            if (await runtime.stats(group)).dead != 0:
                await _renew(runtime, SideQueue(group), label, resend)
        except Exception as error:  # A blob store's own errors too.
            text = f"Its dead letters could not be renewed, and may expire. {describe_error(error)}"
            runtime.conditions.show(label, "renewal", text)
            pause = 6 * RENEW_SOON
        else:
            runtime.conditions.hide(label, "renewal")
            pause = RENEW_INTERVAL


async def _renew(runtime: Runtime, queue: SideQueue, name: str, resend: bool) -> None:
    seen = set[str]()
    bound = not runtime.settings.resources.keys().isdisjoint((name, f"{name}/dead"))
    async with runtime.side_queues.browse(queue) as browser:
        while deliveries := await browser.next(_PAGE):
            old = {}
            for delivery in deliveries:
                entry = read_entry(delivery)
                age = runtime.clock.now() - entry.failed_at.timestamp()
                # A copy would spoil another producer's entry for the tools of the queue's owner.
                ours = wire.ENTRY in delivery.headers or not bound
                if ours and age >= RENEW_INTERVAL and entry.entry_id not in seen:
                    seen.add(entry.entry_id)
                    headers = delivery.headers | {wire.ENTRY: entry.entry_id}
                    old[delivery] = Envelope(delivery.body, headers, wire.new_id(), entry.key)
            if resend and old:
                # A stop between the two steps would leave each entry there twice.
                await uninterrupted(_replace(runtime, queue, browser, old))
            if runtime.blobs is not None:
                for delivery in old:
                    await runtime.blobs.renew(delivery.headers)


async def _replace(
    runtime: Runtime, queue: SideQueue, browser: Browser, copies: dict[Delivery, Envelope]
) -> None:
    errors = await runtime.publisher.send(queue, list(copies.values()))
    if sent := [old for old, error in zip(copies, errors, strict=True) if error is None]:
        await browser.remove(sent)
    if failure := next(filter(None, errors), None):
        raise failure
