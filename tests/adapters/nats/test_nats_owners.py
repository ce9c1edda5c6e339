"""Ordered groups: owners, takeovers, and what a previous owner sends too late."""

import asyncio
import json
from dataclasses import replace

import pytest

import unibus_nats.owning_receiver
from support import released
from support.waiting import until
from unibus.driver import KEY_WINDOW, BrokerError, ConfigError, GroupSpec, NotFound, TopicSpec

pytestmark = pytest.mark.backends("nats")

ONE = GroupSpec(TopicSpec("ledger", ordered=True, partitions=1), "billing", lease=300)
FOUR = replace(ONE, topic=replace(ONE.topic, partitions=4))


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(unibus_nats.owning_receiver, "LOOK_SECONDS", 0.05)
    monkeypatch.setattr(unibus_nats.owning_receiver, "MOVING_SECONDS", 0.05)


@pytest.fixture
async def client(plain, url):
    return await plain(url)


def numbers(deliveries):
    return [int(delivery.body) for delivery in deliveries]


def consumers(transport, group):
    return [r.name.split("/") for r in transport.plan(group) if r.kind == "consumer"]


async def api(client, path, body=None):
    request = json.dumps(body).encode() if body else b""
    answer = json.loads((await client.request(f"$JS.API.{path}", request, timeout=20)).data)
    assert "error" not in answer, answer
    return answer


async def steal(client, transport, group):
    """Pull one message, as a previous owner's late pull does. Returns where to settle it."""
    stream, name = consumers(transport, group)[0]
    inbox = await client.subscribe(client.new_inbox())
    await client.publish(f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}", b"1", inbox.subject)
    return (await inbox.next_msg(timeout=20)).reply


async def owners(js, transport, group):
    """Each worker's partitions."""
    settings = transport.plan(group)[0].settings
    record = await js.get_last_msg(settings["name"], settings["subjects"][0])
    return sorted(member[0] for member in json.loads(record.data).values())


async def collecting(js, transport, receiver, count):
    """Start a `take`, and return it once the consumer has nothing more to give for now."""
    taking = asyncio.create_task(take_all(receiver, count))

    async def all_are_out():
        return not (await js.consumer_info(*consumers(transport, ONE)[0])).num_pending

    await until(all_are_out)
    return taking


async def take_all(receiver, count):
    deliveries = []
    async with asyncio.timeout(30):
        while len(deliveries) < count:
            deliveries += await receiver.receive(32)
    return deliveries


async def test_a_partition_lets_out_a_window_of_messages_in_order(rig):
    transport = await rig.declared(ONE)
    await rig.send(transport, ONE.topic, *range(KEY_WINDOW + 2), partition=0)
    receiver = await rig.join(transport, ONE)
    held = await rig.take(receiver, receiver.partition_window)
    assert numbers(held) == list(range(KEY_WINDOW))
    assert (await transport.stats(ONE)).ready == 2
    await receiver.ack([held[100]])
    assert numbers(await rig.take(receiver, 1)) == [KEY_WINDOW]


async def test_a_partition_lets_out_its_share_of_the_bytes_and_always_one_message(rig):
    group = replace(FOUR, prefetch_bytes=100_000)
    transport = await rig.declared(group)
    await rig.send(transport, group.topic, *[bytes(10_000)] * 20, partition=0)
    await rig.send(transport, group.topic, *[bytes(200_000)] * 2, partition=1)
    receiver = await rig.join(transport, group)
    held = await take_all(receiver, 4)
    await rig.send(transport, group.topic, b"", partition=2)
    held += await take_all(receiver, 1)
    assert sorted(delivery.partition for delivery in held) == [0, 0, 0, 1, 2]
    assert (await transport.stats(group)).ready == 18
    await receiver.ack([delivery for delivery in held if delivery.partition == 1])
    assert len((await rig.take(receiver, 1))[0].body) == 200_000


async def test_partitions_spread_and_one_moves_only_when_its_messages_are_settled(rig, js):
    transport = await rig.declared(FOUR)
    first = await rig.join(transport, FOUR)
    for partition in range(4):
        await rig.send(transport, FOUR.topic, 0, 1, 2, partition=partition)
    held = await rig.take(first, 12)
    second = await rig.join(transport, FOUR)
    await until(lambda: sum(delivery.recalled for delivery in held) == 6)
    recalled = [delivery for delivery in held if delivery.recalled]
    await first.release([delivery for delivery in recalled if delivery.body != b"0"])
    await first.extend(held)
    assert await owners(js, transport, FOUR) == [[], [0, 1, 2, 3]]

    await first.ack([delivery for delivery in recalled if delivery.body == b"0"])
    moved = sorted(await rig.take(second, 4), key=lambda delivery: delivery.partition)
    assert numbers(moved) == [1, 2, 1, 2]
    assert [len(share) for share in await owners(js, transport, FOUR)] == [2, 2]
    assert not any(delivery.lost for delivery in held)

    await first.close()
    rest = sorted(await rig.take(second, 6), key=lambda delivery: delivery.partition)
    assert numbers(rest) == [0, 1, 2, 0, 1, 2]
    assert await owners(js, transport, FOUR) == [[0, 1, 2, 3]]


async def test_a_dead_owners_messages_come_back_in_order_and_counted(rig):
    group = replace(ONE, lease=3)
    transport = await rig.declared(group)
    await rig.send(transport, group.topic, *range(6), partition=0)
    dying = await rig.join(transport, group)
    held = await rig.take(dying, 6)
    await dying.ack([held[1], held[4]])
    await transport.close()
    other = await rig.open()
    await rig.send(other, group.topic, 6, partition=0)
    again = await rig.take(await rig.join(other, group), 5)
    assert numbers(again) == [0, 2, 3, 5, 6]
    assert all(delivery.count > 1 for delivery in again[:4])


async def test_a_release_recalls_what_came_after_it(rig):
    transport = await rig.declared(ONE)
    await rig.send(transport, ONE.topic, *range(3), partition=0)
    receiver = await rig.join(transport, ONE)
    first, second = await rig.take(receiver, 2)
    await receiver.release([first])
    assert second.recalled
    await receiver.release([second])
    assert numbers(await rig.take(receiver, 3)) == [0, 1, 2]


async def test_nothing_overtakes_a_message_that_a_late_pull_took(rig, client, js):
    transport = await rig.declared(ONE)
    await rig.send(transport, ONE.topic, 0, partition=0)
    receiver = await rig.join(transport, ONE)
    (running,) = await rig.take(receiver, 1)

    async def no_pull_is_open():
        return not (await js.consumer_info(*consumers(transport, ONE)[0])).num_waiting

    await until(no_pull_is_open)
    await rig.send(transport, ONE.topic, 1, 2, 3, partition=0)
    stolen = await steal(client, transport, ONE)
    taking = await collecting(js, transport, receiver, 3)
    await client.publish(stolen, b"-NAK")
    assert numbers(await taking) == [1, 2, 3]
    assert not (running.lost or running.recalled)


async def test_a_late_acknowledgement_does_not_stand_in_for_a_missing_message(rig, client, js):
    transport = await rig.declared(ONE)
    await rig.send(transport, ONE.topic, *range(4), partition=0)
    zero, one, two = [await steal(client, transport, ONE) for _ in range(3)]
    for subject in (zero, two):
        await client.request(subject, b"-NAK", timeout=20)
    taking = await collecting(js, transport, await rig.join(transport, ONE), 3)
    # Now as many are unfinished as the new owner has, but they are not the same ones.
    await client.request(zero, b"+ACK", timeout=20)

    async def it_has_asked_again():
        info = await js.consumer_info(*consumers(transport, ONE)[0])
        return info.delivered.consumer_seq >= 8

    await until(it_has_asked_again)
    await client.publish(one, b"-NAK")
    assert numbers(await taking) == [1, 2, 3]


async def test_a_late_nak_gives_nobody_a_message_that_is_running(rig, client):
    transport = await rig.declared(ONE)
    await rig.send(transport, ONE.topic, 0, partition=0)
    owner = await rig.join(transport, ONE)
    (running,) = await rig.take(owner, 1)
    waiting = asyncio.create_task((await rig.join(transport, ONE)).receive(1))
    await client.request(running.handle.subject, b"-NAK", timeout=20)
    await rig.send(transport, ONE.topic, 1, partition=0)
    assert numbers(await rig.take(owner, 1)) == [1]
    assert not (running.lost or waiting.done())
    await owner.ack([running])
    await owner.close()
    assert numbers(await waiting) == [1]


async def test_an_owner_that_was_replaced_loses_its_messages_and_renews_nothing(rig, js):
    transport = await rig.declared(ONE)
    await rig.send(transport, ONE.topic, 0, partition=0)
    receiver = await rig.join(transport, ONE)
    (held,) = await rig.take(receiver, 1)
    record = receiver._record
    subject = transport.plan(ONE)[0].settings["subjects"][0]
    late = type(record)(receiver.connection, receiver.names)
    await late.read()
    await js.publish(subject, b'{"successor":[[0],375.0,false,null]}')
    assert not await late.write(record.own)
    await until(lambda: held.lost)
    await receiver.ack([held])
    assert (await transport.stats(ONE)).in_flight == 1
    assert await owners(js, transport, ONE) == [[0]]


async def test_deleted_owners_are_noticed_and_restored(rig, js):
    transport = await rig.declared(ONE)
    receiver = await rig.join(transport, ONE)
    await js.delete_stream(transport.plan(ONE)[0].name)
    with pytest.raises(NotFound, match="owners"):
        await rig.take(receiver, 1)
    await transport.declare_group(ONE)
    await rig.send(transport, ONE.topic, 0, partition=0)
    assert numbers(await rig.take(await rig.join(transport, ONE), 1)) == [0]


async def test_a_replay_is_refused_while_a_full_worker_owns_a_partition(rig):
    transport = await rig.declared(ONE)
    await rig.join(transport, ONE)
    with pytest.raises(BrokerError, match="Stop the workers"):
        await transport.rewind(ONE, 0)


async def test_a_group_of_format_1_is_migrated_at_its_declaration(rig, client):
    await released.declare_format_1(rig.url, rig.namespace, FOUR)
    worker = await rig.open(provision=False)
    await rig.send(worker, FOUR.topic, *range(4), partition=3)
    # What a stopped worker leaves: one message finished, and the next handed back.
    stream, name = consumers(worker, FOUR)[3]
    puller = await client.jetstream().pull_subscribe_bind(name, stream)
    await (await puller.fetch(1, timeout=20))[0].ack_sync()
    await (await puller.fetch(1, timeout=20))[0].nak()
    with pytest.raises(ConfigError, match="`unibus declare`"):
        await worker.receiver(FOUR, 32)
    with pytest.raises(ConfigError, match="`unibus declare`"):
        await worker.rewind(FOUR, 0)

    await asyncio.gather(*(rig.declared(FOUR) for _ in range(3)))
    receiver = await rig.join(worker, FOUR)
    assert receiver.partition_window == KEY_WINDOW
    assert numbers(await rig.take(receiver, 3)) == [1, 2, 3]
