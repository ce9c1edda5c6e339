"""Leaving a broker: counting what it still has, and moving its dead letters.

Both work on a connection to that broker alone, so nothing here can be answered by another.
"""

import asyncio
import contextlib
import dataclasses
import functools

from unibus._api.dead_letter import read_entry
from unibus._codec import wire
from unibus._engine.consume.holds import is_fence
from unibus._engine.runtime import Runtime
from unibus.driver import Delivery, Envelope, GroupSpec, SideQueue, Stats

_PAGE = 100
_POLL = 0.05
# For how long the workers' markers are given to pass, before they count as messages.
_FENCE_WAIT = 2.0


async def count_left(runtime: Runtime, group: GroupSpec, *, detached: bool) -> Stats:
    """A group's counts, without the markers that workers use to keep order across brokers."""
    connection = runtime.connection
    count = functools.partial(connection.call, functools.partial(connection.stats, group))
    stats = await count()
    if stats.ready and stats.in_flight is None and group.topic.ordered:
        if detached:
            await _remove_fences(runtime, group)
        deadline = runtime.loop.time() + _FENCE_WAIT
        while (stats := await count()).ready and runtime.loop.time() < deadline:
            await asyncio.sleep(_POLL)
    return stats


async def _remove_fences(runtime: Runtime, group: GroupSpec) -> None:
    """Take the markers that the last worker left behind. Any message goes back untouched."""
    connection, size = runtime.connection, runtime.connection.capabilities.max_batch
    receiver = await connection.call(lambda: connection.transport.receiver(group, size))
    try:
        messages: list[Delivery] = []
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FENCE_WAIT):
                while not messages:
                    page = await connection.once(lambda: receiver.receive(size))
                    messages = [delivery for delivery in page if not is_fence(delivery)]
                    if fences := list(filter(is_fence, page)):
                        await connection.once(functools.partial(receiver.ack, fences))
        if messages:
            await connection.once(lambda: receiver.release(messages))
    finally:
        await connection.once(receiver.close)


async def move_dead_letters(
    old: Runtime, new: Runtime, topic: str, name: str
) -> tuple[int, list[str]]:
    """Move a group's entries as they are. Returns how many, and why any others stayed.

    An entry is removed only after the new broker has confirmed it. After an interruption, one that
    both have is not copied again.
    """
    source = await old.group(topic, name)
    new.connection.backend.require_topic(source.topic)
    await new.topology.restore(source.topic)
    target = dataclasses.replace(source, topic=await new.topology.existing(source.topic.name))
    moved, stayed = 0, []
    async with old.side_queues.browse(SideQueue(source)) as browser:
        present = None
        while page := await browser.next(_PAGE):
            if present is None:
                await new.topology.declare(target)
                present = await _entry_ids(new, target)
            copies = {d: _copy(d) for d in page if read_entry(d).entry_id not in present}
            envelopes = list(copies.values())
            errors = await new.publisher.send(SideQueue(target), envelopes) if copies else []
            failed = {d: error for d, error in zip(copies, errors, strict=True) if error}
            if done := [delivery for delivery in page if delivery not in failed]:
                await browser.remove(done)
            moved += len(done)
            stayed += [f"Entry {read_entry(d).entry_id}: {error}" for d, error in failed.items()]
            if failed and not new.connection.up.is_set():
                break
    return moved, stayed


async def _entry_ids(runtime: Runtime, group: GroupSpec) -> set[str]:
    found: set[str] = set()
    async with runtime.side_queues.browse(SideQueue(group)) as browser:
        while page := await browser.next(_PAGE):
            found.update(read_entry(delivery).entry_id for delivery in page)
    return found


def _copy(delivery: Delivery) -> Envelope:
    # An entry that the broker made has its ids from the broker, and would get others.
    entry = read_entry(delivery)
    headers = {**delivery.headers, wire.ENTRY: entry.entry_id, wire.ID: entry.id}
    if wire.HOLDS in headers:
        headers[wire.HOLDS] = wire.MOVED
    # A fresh token, or a broker that the entry is moved back to might drop it as a repeat.
    return Envelope(delivery.body, headers, wire.new_id(), entry.key)
