"""The policies, with every broker up and with one down."""

import pytest

from support.waiting import until
from unibus import (
    AccessDenied,
    Bus,
    Dedup,
    Disconnected,
    Message,
    PublishRefused,
    PublishUnknown,
)
from unibus.bus import engine_of

TOLERANT = ["failover", "spread", "mirror"]


def with_group(bus, seen=None, **options):
    async def handle(number: int):
        seen.append(number)

    bus.subscribe("t", group="g", **options)(handle)
    return bus


async def ready(*brokers):
    return [(await broker.stats()).ready for broker in brokers]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [10, 0]),
        ({"publish_policy": "failover"}, [10, 0]),
        ({"publish_policy": "spread"}, [5, 5]),
        ({"publish_policy": "mirror"}, [10, 10]),
        ({"cutover": "pending"}, [0, 10]),
        ({"cutover": "2000-01-01T00:00Z"}, [10, 0]),
    ],
)
async def test_the_policy_places_messages_and_stats_add_up(both, new, old, settings, expected):
    async with with_group(both(**settings)) as bus:
        for number in range(10):
            await bus.publish("t", number)
        assert await ready(new, old) == expected
        assert (await bus.stats("t", "g")).ready == sum(expected)


async def test_mirrored_copies_share_id_and_source_and_are_handled_once(both, new, old):
    bus, seen, copies = both(publish_policy="mirror"), [], []
    with_group(bus, seen, dedup=Dedup(new.url))

    @bus.subscribe("t", group="raw")
    async def raw(message: Message[int]):
        copies.append((message.id, message.source))

    async def empty():
        stats = await bus.stats("t", "g")
        return stats.ready + stats.in_flight + stats.delayed == 0

    async with bus.running():
        ids = await bus.publish_many("t", range(5))
        await until(lambda: len(copies) == 10)
        await until(empty)
    assert sorted(copies) == sorted((id, "/unibus") for id in ids * 2)
    assert sorted(seen) == list(range(5))


@pytest.mark.parametrize("policy", TOLERANT)
async def test_a_bus_starts_and_works_with_a_member_down_and_health_names_it(both, new, policy):
    await new.kill()
    seen = []
    async with with_group(both(publish_policy=policy), seen).running() as bus:
        for number in range(4):
            await bus.publish("t", number)
        await until(lambda: len(seen) == 4)
        assert list((await bus.health()).reasons) == [f"broker {new.url}"]
        new.start()
        await until(bus.health)
        await new.publish("t", 9)
        await until(lambda: 9 in seen)


async def test_first_needs_its_broker_and_no_other(both, new, old):
    await new.kill()
    with pytest.raises(Disconnected, match=new.url):
        await both(connect_timeout=0.3).__aenter__()
    async with both(cutover="pending"):
        pass


@pytest.mark.parametrize("policy", TOLERANT)
async def test_a_member_that_comes_back_empty_has_its_groups_before_a_message(both, new, policy):
    async with with_group(both(publish_policy=policy)) as bus:
        await new.kill()
        await until(lambda: unhealthy(bus))
        new.transports[0]._broker.topics.clear()
        groups_at_send, send = [], new.transports[0].send

        async def watched(destination, batch):
            groups_at_send.append(list(new.transports[0]._topic("t").groups))
            return await send(destination, batch)

        async def reaches_it():
            await bus.publish("t", 1)
            return groups_at_send

        new.transports[0].send = watched
        new.start()
        await until(reaches_it)
    assert groups_at_send == [["g"]]


async def unhealthy(bus):
    return not await bus.health()


@pytest.mark.parametrize("policy", TOLERANT)
async def test_a_silent_member_leaves_time_for_the_other(both, new, old, policy):
    async with with_group(both(publish_policy=policy, publish_timeout=3)) as bus:
        new.silent = True
        await bus.publish("t", 1)
        await bus.publish_many("t", [2, 3])
        assert await ready(old) == [3]


@pytest.mark.parametrize("policy", TOLERANT)
async def test_a_doubt_on_one_member_is_not_turned_into_a_refusal(both, new, old, policy):
    async with with_group(both(publish_policy=policy, publish_timeout=0.4)) as bus:
        new.answer, old.answer = Disconnected("Cut."), AccessDenied("No.")
        with pytest.raises(PublishUnknown):
            await bus.publish("t", 1)
        new.answer = AccessDenied("No.")
        with pytest.raises(PublishRefused):
            await bus.publish("t", 1)


async def test_first_refuses_rather_than_publish_elsewhere(both, new, old):
    async with with_group(both(publish_timeout=0.3)) as bus:
        await new.kill()
        await until(
            lambda: not engine_of(bus).runtime().connection.transport.members[0].up.is_set()
        )
        with pytest.raises(PublishRefused, match=new.url):
            await bus.publish("t", 1)
        assert await ready(old) == [0]


async def test_wrong_options_on_one_member_stop_the_start(new, tmp_path):
    (tmp_path / "notes.db").write_text("This is no database. " * 100)
    bus = Bus([new.url, f"sqlite:///{tmp_path}/notes.db"], publish_policy="failover")
    with pytest.raises(Exception, match=r"notes\.db"):
        await bus.__aenter__()
