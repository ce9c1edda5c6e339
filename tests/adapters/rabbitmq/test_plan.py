"""Resources made from the plan alone, by the plain client."""

import json

import aio_pika
import pytest

from support.waiting import until
from unibus import Message, NotFound, Reject, Retry, Topic
from unibus.driver import GroupSpec, TopicSpec

pytestmark = pytest.mark.backends("rabbitmq")


async def create(channel, kind, settings):
    if kind.endswith("exchange"):
        await channel.declare_exchange(**settings)
    elif kind.endswith(("queue", "stream")):
        await channel.declare_queue(**settings)
    elif kind == "binding":
        find = getattr(channel, f"get_{settings['destination_type']}")
        target = await find(settings["destination"])
        await target.bind(
            settings["source"], settings["routing_key"], arguments=settings["arguments"]
        )
    else:
        assert (kind, settings["exchange"]) == ("catalog entry", "")
        message = aio_pika.Message(settings["payload"].encode(), **settings["properties"])
        await channel.default_exchange.publish(message, settings["routing_key"])


@pytest.mark.parametrize(
    ("ordered", "options"),
    [
        (
            False,
            {
                "topics": {
                    "orders": {
                        "stream": True,
                        "sources": [{"exchange": "amq.topic", "key": "unused"}],
                    }
                }
            },
        ),
        (True, {"streams": False}),
        (False, {"queue_type": "classic"}),
    ],
    ids=["plain", "ordered", "classic"],
)
async def test_a_bus_runs_on_what_was_made_from_the_plan(rig, bus, plain, heard, ordered, options):
    spec = TopicSpec("orders", ordered=ordered, partitions=2, retention=3600)
    group, planner = GroupSpec(spec, "g"), rig.build(**options)
    rows = [(r.kind, r.settings) for target in (spec, group) for r in planner.plan(target)]
    for kind, settings in json.loads(json.dumps(rows)):
        await create(plain, kind, settings)

    worker, seen = bus(provision=False, options=options), []
    topic = Topic("orders", ordered=ordered, partitions=2, retention=3600)

    @worker.subscribe(topic, group="g", retry=Retry(delay=0.1))
    async def handle(message: Message[bytes]) -> None:
        seen.append(message.attempt)
        raise ValueError("flaky") if message.attempt == 1 else Reject("bad")

    async with worker.running():
        await worker.publish(topic, b"body", key="k")
        (letter,) = await until(worker.dead_letters("orders", "g").list)
    assert (letter.body, seen) == (b"body", [1, 2])

    # It is what unibus would have made, and the catalog knows the topic and its group.
    transport = await rig.open(**options)
    assert await transport.describe("orders") == spec
    await transport.declare_group(group)
    assert heard.losses == []
    await transport.delete_topic("orders")
    with pytest.raises(NotFound):
        await transport.stats(group)
