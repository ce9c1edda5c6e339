"""Promise 5: a dead letter can be found, and mended."""

from unibus import Dedup, Message, Reject
from unibus._admin.find import find
from unibus.testing.contract.checks import check, equal
from unibus.testing.contract.harness import GROUP, Harness
from unibus.testing.contract.registry import case


async def reject_wrong(message: Message[bytes]) -> None:
    if message.body == b"wrong":
        raise Reject("wrong")


@case(5, "ordering")
async def a_mended_message_reaches_its_group_alone_and_passes_dedup(h: Harness) -> None:
    topic, bus, seen = h.topic(ordered=True), h.bus(), []

    async def note(message: Message[bytes]) -> None:
        await reject_wrong(message)
        seen.append((message.body, message.key, dict(message.headers), message.edited_from))

    history = h.subscribe(bus, topic, note, dedup=Dedup(f"memory://{h.namespace}"))
    other = h.subscribe(bus, topic, group="other")
    await h.start(bus)
    await h.client.publish(topic, b"wrong", id="m", key="k", headers={"a": "b"})
    await h.dead(topic, 1)
    # From here on, dedup knows the id as handled.
    await h.client.publish(topic, b"twin", id="m", key="k")
    await h.handled(history, ["m"])
    letters = h.client.dead_letters(topic, GROUP)
    equal(await letters.redrive(transform=lambda entry: b"not " + entry.body), 1, "The count")
    await h.until(lambda: len(seen) == 2, "the mended message")
    equal(seen[1], (b"not wrong", "k", {"a": "b"}, "m"), "The mended message")
    await h.sentinel(topic, other)
    equal(set(other.done), {"m"}, "What the other group got")
    await h.dead(topic, 0)


@case(5)
async def a_search_finds_a_message_by_key_and_consumes_nothing(h: Harness) -> None:
    topic, _ = await h.worked_topic(reject_wrong)
    for key in ("k1", "k2"):
        await h.client.publish(topic, b"wrong", id=f"of-{key}", key=key)
    await h.dead(topic, 2)
    found = await find(h.client, [(topic.name, GROUP)], key="k2", timeout=h.patience)
    equal([(entry.group, entry.id) for entry in found.dead], [(GROUP, "of-k2")], "Dead letters")
    histories = [place for place in found.places if place.group is None]
    if any(place.problem is None for place in histories):
        equal({each.message.id for each in found.published}, {"of-k2"}, "The history")
    else:
        check(histories, "The search did not say that it could not read the history.")
    await h.dead(topic, 2)
