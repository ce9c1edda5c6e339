"""Promise 11: of a slot's messages, only the newest runs."""

from unibus.testing.contract.checks import equal
from unibus.testing.contract.harness import GROUP, Harness
from unibus.testing.contract.registry import case


@case(11)
async def every_group_runs_only_the_newest_message_of_a_slot(h: Harness) -> None:
    topic, bus = h.topic(), h.bus()
    await h.declare(topic, GROUP, "other")
    await h.send(topic, "old", "older", slot="moved")
    await h.send(topic, "new", slot="moved", delay=0.3)
    await h.send(topic, "cancelled", slot="gone")
    await h.client.cancel(topic, "gone")
    histories = {group: h.subscribe(bus, topic, group=group) for group in (GROUP, "other")}
    await h.start(bus)
    for group, history in histories.items():
        await h.handled(history, ["new"])
        await h.drained(topic, group)
        equal(set(history.done), {"new"}, f"What group {group!r} handled")
