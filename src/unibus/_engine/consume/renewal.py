"""Keeping dead letters where the broker, or the blob store, removes things by age."""

import asyncio
import random

from unibus._api.dead_letter import read_entry
from unibus._codec import wire
from unibus._engine.runtime import Runtime
from unibus._util.text import describe_error
from unibus.driver import Browser, Delivery, Envelope, GroupSpec, SideQueue, uninterrupted

INTERVAL = 86_400.0
"""Also the age from which an entry is renewed. Far below any ceiling, to outlast idle days."""
SOON = 600.0
_PAGE = 10
_LOW_CEILING = 365 * 86_400.0


async def keep_renewing(runtime: Runtime, group: GroupSpec) -> None:
    """Runs until cancelled, unless nothing would expire."""
    ceiling = runtime.connection.capabilities.max_retention or _LOW_CEILING
    resend = ceiling < min(group.dead_retention, _LOW_CEILING)
    label, pause = f"{group.topic.name}/{group.name}", SOON
    while resend or runtime.blobs is not None:
        # Varied, so that workers that start together do not queue for the lock.
        await asyncio.sleep(random.uniform(pause / 2, pause))
        try:
            if (await runtime.stats(group)).dead != 0:
                await _renew(runtime, SideQueue(group), label, resend)
        except Exception as error:  # A blob store's own errors too.
            text = f"Its dead letters could not be renewed, and may expire. {describe_error(error)}"
            runtime.conditions.show(label, "renewal", text)
            pause = 6 * SOON
        else:
            runtime.conditions.hide(label, "renewal")
            pause = INTERVAL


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
                if ours and age >= INTERVAL and entry.entry_id not in seen:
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
