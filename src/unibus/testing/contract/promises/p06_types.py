"""Promise 6: a key's order holds across event types, and across versions that know more of them."""

from typing import Any

from pydantic import BaseModel

from unibus import Bus, Topic, event
from unibus.testing.contract.checks import equal
from unibus.testing.contract.harness import GROUP, Harness
from unibus.testing.contract.registry import case


@event("unibus.contract.opened")
class Opened(BaseModel):
    number: int


@event("unibus.contract.closed")
class Closed(BaseModel):
    number: int


@case(6, "ordering")
async def an_unknown_type_and_its_key_wait_for_a_newer_worker(h: Harness) -> None:
    old = h.topic(model=Opened, ordered=True, partitions=1)
    new = h.topic(model=Opened | Closed, ordered=True, partitions=1)
    seen: list[Opened | Closed] = []

    def version(topic: Topic[Any]) -> Bus:
        bus = h.bus()
        group = bus.group(topic, GROUP)

        @group.on
        async def opened(event: Opened) -> None:
            seen.append(event)

        if topic is new:

            @group.on
            async def closed(event: Closed) -> None:
                seen.append(event)

        return bus

    worker = await h.start(version(old))
    sent: list[Opened | Closed] = [Opened(number=1), Closed(number=2), Opened(number=3)]
    for payload in sent:
        await h.client.publish(new, payload, key="k")
    await h.warned(worker.bus, "newer worker", "the old worker to say that it waits")
    equal(seen, sent[:1], "What the old worker handled")
    await worker.stop()
    await h.start(version(new))
    await h.until(lambda: len(seen) >= 3, "the newer worker to go on")
    equal(seen, sent, "The events")
    await h.none_dead(new)
