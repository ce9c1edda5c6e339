"""What the core's journal of keys that are set aside needs of an adapter."""

import asyncio
import random
from dataclasses import replace

import pytest

from support.waiting import until
from unibus.driver import KEY_WINDOW, Busy, GroupSpec, Header, NotFound, SideQueue, TopicSpec

pytestmark = pytest.mark.backends("rabbitmq", "kafka", "nats")

TOPIC = TopicSpec("ledger", ordered=True, partitions=2)
GROUP = GroupSpec(TOPIC, "billing")
ASIDE = SideQueue(GROUP, "aside")


async def one_pass(transport, queue=ASIDE, *, remove=()):
    browser, seen = await transport.browse(queue), []
    try:
        while page := await browser.next(100):
            seen += [entry.body for entry in page]
            await browser.remove([entry for entry in page if entry.body in remove])
    finally:
        await browser.close()
    return sorted(seen)


class Worker:
    """Keeps each partition's first delivery as its anchor, and acknowledges the others."""

    def __init__(self, rig, receiver):
        self.receiver, self.seen, self.anchors = receiver, [], {}
        self._tasks = [asyncio.create_task(work()) for work in (self._receive, self._tend)]
        rig.push_async_callback(self.stop)

    @classmethod
    async def join(cls, rig, group=GROUP):
        return cls(rig, await rig.join(await rig.open(), group, KEY_WINDOW))

    def bodies(self, partition):
        return [d.body for d in self.seen if d.partition == partition]

    async def stop(self):
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        results = await asyncio.gather(*tasks, return_exceptions=True)
        assert all(isinstance(result, asyncio.CancelledError) for result in results), results

    async def _receive(self):
        while True:
            batch = await self.receiver.receive(64)
            self.seen += batch
            for delivery in batch:
                delivery.anchor = delivery.body.startswith(b"anchor")
                if delivery.anchor:
                    self.anchors[delivery.partition] = delivery
            await self.receiver.ack([d for d in batch if not d.anchor])

    async def _tend(self):
        while True:
            await asyncio.sleep(0.02)
            for partition, anchor in list(self.anchors.items()):
                if anchor.lost or anchor.recalled:
                    del self.anchors[partition]
                    if not anchor.lost:
                        await self.receiver.release([anchor])


async def publish(rig, transport, *bodies, partitions=(0, 1), to=TOPIC):
    for partition in partitions:
        await rig.send(transport, to, *bodies, partition=partition, key=f"k{partition}")


async def test_only_an_ordered_group_has_a_journal_and_it_is_one_resource(rig):
    def journals(group):
        return [r for r in rig.build().plan(group) if "aside" in r.name]

    assert len(journals(GROUP)) == 1
    assert journals(replace(GROUP, topic=TopicSpec("ledger"))) == []
    assert journals(replace(GROUP, temporary=True)) == []


async def test_entries_outlast_the_dead_letters_and_are_not_counted_among_them(rig):
    group = replace(GROUP, dead_retention=1)
    transport, aside = await rig.declared(group), SideQueue(group, "aside")
    assert await one_pass(transport, aside) == []
    await rig.send(transport, aside, "a", "b")
    await rig.send(transport, SideQueue(group), "dead")

    async def expired():
        return (await transport.stats(group)).dead == 0

    await until(expired)
    assert await one_pass(transport, aside, remove={b"a"}) == [b"a", b"b"]
    assert await one_pass(await rig.open(), aside) == [b"b"]


@pytest.mark.parametrize("whole", [False, True])
async def test_the_journal_goes_with_its_group_or_topic(rig, whole):
    transport = await rig.declared(GROUP)
    await rig.send(transport, ASIDE, "old")
    other = await rig.open()
    await (other.delete_topic("ledger") if whole else other.delete_group("ledger", "billing"))
    with pytest.raises(NotFound):
        await one_pass(transport)
    await rig.declared(GROUP)
    assert await one_pass(transport) == []


async def test_passes_that_collide_are_whole_or_busy(rig):
    entries = sorted(str(n).encode() for n in range(600))
    await rig.send(await rig.declared(GROUP), ASIDE, *entries)

    async def passes(transport):
        for _ in range(3):
            while True:
                try:
                    assert await one_pass(transport) == entries
                    break
                except Busy:
                    await asyncio.sleep(random.uniform(0, 0.3))

    await asyncio.gather(*[passes(await rig.open()) for _ in range(3)])


async def test_a_pass_ends_although_entries_keep_coming(rig):
    transport, entries = await rig.declared(GROUP), {str(n).encode() for n in range(250)}
    await rig.send(transport, ASIDE, *entries)
    passing = asyncio.create_task(one_pass(await rig.open(), remove=entries))

    async def write():
        while not passing.done():
            await rig.send(transport, ASIDE, "new")

    await asyncio.gather(passing, *[write() for _ in range(4)])
    assert set(passing.result()) - {b"new"} == entries


async def test_only_the_first_delivery_is_a_takeover_also_when_it_comes_again(rig):
    transport = await rig.declared(GROUP)
    await publish(rig, transport, "first", partitions=[0])
    earlier = await rig.join(transport, GROUP, KEY_WINDOW)
    await earlier.release(await rig.take(earlier, 1))
    await earlier.close()
    receiver = await rig.join(transport, GROUP, KEY_WINDOW)
    (first,) = await rig.take(receiver, 1)
    assert first.takeover
    await receiver.release([first])
    (again,) = await rig.take(receiver, 1)
    assert (again.body, again.takeover) == (b"first", True)
    await publish(rig, transport, "later", partitions=[0])
    await publish(rig, transport, "redriven", partitions=[0], to=GROUP)
    assert [d.takeover for d in await rig.take(receiver, 2)] == [False, False]


async def test_an_anchor_larger_than_the_share_of_bytes_stops_nothing(rig):
    group = replace(GROUP, prefetch_bytes=2**16)
    transport = await rig.declared(group)
    await publish(rig, transport, b"anchor" + bytes(2**18), partitions=[0])
    worker = await Worker.join(rig, group)
    await until(lambda: worker.anchors)
    await publish(rig, transport, *map(str, range(600)), partitions=[0])
    await until(lambda: len(worker.seen) == 601)
    await worker.receiver.flush()
    await worker.stop()
    await worker.receiver.release(list(worker.anchors.values()))
    await worker.receiver.close()
    successor = await Worker.join(rig, group)
    await publish(rig, transport, "next", partitions=[0])
    await until(lambda: len(successor.seen) >= 2)
    assert [(d.body[:6], d.takeover) for d in successor.seen] == [
        (b"anchor", True),
        (b"next", False),
    ]


async def test_an_idle_partition_with_an_anchor_moves_to_a_worker_that_joins(rig):
    transport = await rig.declared(GROUP)
    await publish(rig, transport, "anchor", "done")
    first = await Worker.join(rig)
    await until(lambda: len(first.seen) == 4)
    second = await Worker.join(rig)
    await until(lambda: len(first.anchors) == len(second.anchors) == 1)
    (kept,), (moved,) = first.anchors, second.anchors
    assert kept != moved
    await publish(rig, transport, "new")
    await until(lambda: b"new" in first.bodies(kept) and b"new" in second.bodies(moved))
    assert second.seen[0].takeover
    assert set(second.bodies(moved)[:-1]) == {b"anchor"}


@pytest.mark.backends("kafka", "nats")  # On RabbitMQ the owner has no choice.
async def test_a_partition_with_an_anchor_moves_rather_than_one_with_a_running_handler(rig):
    transport = await rig.declared(GROUP)
    await publish(rig, transport, "anchor", partitions=[0])
    first = await Worker.join(rig)
    await until(lambda: first.anchors)
    await publish(rig, transport, "anchor that is a long job", partitions=[1])
    await until(lambda: len(first.anchors) == 2)
    first.anchors.pop(1).anchor = False
    second = await Worker.join(rig)
    await until(lambda: second.anchors)
    assert list(second.anchors) == [0]


async def test_a_delay_neither_holds_nor_reorders_an_ordered_message(rig):
    transport = await rig.declared(GROUP)
    headers = {Header.NOT_BEFORE: "2999-01-01T00:00:00+00:00"}
    for to in (TOPIC, GROUP):
        batch = [
            rig.envelope("delayed", partition=0, key="k", headers=headers),
            rig.envelope("plain", partition=0, key="k"),
        ]
        for envelope in batch:
            assert list(await transport.send(to, [envelope])) == [None]
    got = await rig.take(await rig.join(transport, GROUP, KEY_WINDOW), 4)
    assert [d.body for d in got[:1] + got[-1:]] == [b"delayed", b"plain"]
