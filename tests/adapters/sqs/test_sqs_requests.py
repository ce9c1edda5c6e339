"""Batches, polls and leases, at the port."""

import asyncio
import itertools
import sys
import threading
import time
from collections import Counter
from dataclasses import replace

import pytest

from adapters.sqs.support import GROUP, ORDERED, ORDERED_GROUP, TOPIC
from support.fault_proxy import Refuse
from support.rig import envelope, send, take
from support.waiting import until
from unibus.driver import BrokerError, Busy, PublishRefused, SideQueue
from unibus_sqs import browser as browsing

pytestmark = pytest.mark.backends("sqs")

LONG_LEASE = replace(GROUP, lease=600)


async def ready(transport, count):
    return (await transport.stats(GROUP)).ready == count


async def test_polls_ask_for_no_more_than_fits_the_byte_bound(rig):
    group = replace(GROUP, prefetch_bytes=25_000)
    transport = await rig.declared(group)
    await send(transport, TOPIC, *["x" * 10_000] * 9)
    receiver = await rig.join(transport, group)
    await take(receiver, 1)  # The first poll cannot know the size.
    assert [len(await receiver.receive(100)) for _ in range(4)] == [2] * 4


async def test_large_messages_are_split_by_size_and_one_too_large_is_refused(rig, proxy):
    transport = await rig.declared(GROUP, url=proxy.url)
    bodies = ["é" * 50_000, b"\xff" * 75_000, "x" * 262_145, "x" * 100_000, "small"]
    results = await transport.send(TOPIC, [envelope(body) for body in bodies])
    assert isinstance(results.pop(2), PublishRefused)
    assert results == [None] * 4
    assert proxy.requests["PublishBatch"] == 2
    assert await ready(transport, 4)


@pytest.mark.parametrize("destination", [TOPIC, GROUP], ids=["sns", "sqs"])
async def test_each_entry_of_a_batch_has_its_own_result(rig, proxy, destination):
    faults = {"2": Refuse("InternalError", 500), "5": Refuse("Throttled"), "7": Refuse("Invalid")}
    transport = await rig.declared(GROUP, url=proxy.url)
    proxy.on_entry = lambda request, entry: faults.get(entry["Id"])
    results = await transport.send(destination, [envelope(n) for n in range(10)])
    assert [n for n, error in enumerate(results) if error] == [2, 5, 7]
    assert isinstance(results[2], BrokerError)
    assert not isinstance(results[2], Busy)
    assert isinstance(results[5], Busy)
    assert isinstance(results[7], PublishRefused)
    assert await ready(transport, 7)


async def test_an_entry_that_spoils_its_request_is_refused_alone(rig, proxy):
    transport = await rig.declared(GROUP, url=proxy.url)
    proxy.on_request = lambda request: b"=bad" in request.body and Refuse("InvalidParameter")
    results = await transport.send(TOPIC, [envelope(body) for body in ("a", "bad", "c")])
    assert [type(result) for result in results] == [type(None), PublishRefused, type(None)]
    assert await ready(transport, 2)


async def test_an_ack_repeats_only_what_failed_and_loses_what_is_refused(rig, proxy):
    transport = await rig.declared(GROUP, url=proxy.url)
    await send(transport, TOPIC, *range(10))
    receiver = await rig.join(transport, GROUP, 10)
    held = await take(receiver, 10)
    tried = Counter()
    faults = {"1": Refuse("InternalError", 500), "2": Refuse("ReceiptHandleIsInvalid")}
    proxy.on_entry = lambda _, entry: tried.update([entry["Id"]]) or faults.pop(entry["Id"], 0)
    await receiver.ack(held)
    assert tried == Counter("01234567891")
    assert [delivery for delivery in held if delivery.lost] == [held[2]]
    assert (await transport.stats(GROUP)).in_flight == 1
    await receiver.close()


@pytest.mark.usefixtures("unhurried")
async def test_a_backlog_is_fetched_by_several_polls_at_once(rig, proxy):
    transport = await rig.declared(GROUP, url=proxy.url)
    await send(transport, TOPIC, *range(50))
    receiver = await rig.join(transport, GROUP, 40)
    first = await receiver.receive(40)
    all_four = threading.Barrier(4, timeout=10)
    proxy.on_request = lambda r: r.operation == "ReceiveMessage" and all_four.wait() is None
    rest = await take(receiver, 40)
    assert sorted(int(delivery.body) for delivery in first + rest) == list(range(50))
    assert not all_four.broken
    await receiver.close()


async def test_a_message_taken_by_an_idle_poll_gets_its_whole_lease(rig, proxy):
    hidden = []

    def note(request):
        for params in (request.params, *request.entries):
            hidden.extend([params["VisibilityTimeout"]] if "VisibilityTimeout" in params else [])

    transport = await rig.declared(GROUP, url=proxy.url)
    await send(transport, TOPIC, "x")
    receiver = await rig.join(transport, LONG_LEASE, 10)
    proxy.on_request = note
    await take(receiver, 1)
    assert hidden == [3, 601]
    await receiver.close()


async def test_a_partition_does_not_go_on_past_a_message_lost_before_hand_over(rig, proxy):
    transport = await rig.declared(ORDERED_GROUP, url=proxy.url)
    await send(transport, ORDERED, *range(3), partition=1)
    receiver = await rig.join(transport, replace(ORDERED_GROUP, lease=1), 10)
    faults = {"0": Refuse("ReceiptHandleIsInvalid")}
    proxy.on_entry = lambda _, entry: faults.pop(entry["Id"], None)
    # An answer that is late enough to have used up some of the lease.
    proxy.on_request = lambda r: faults and r.operation == "ReceiveMessage" and time.sleep(1.1)
    held = await take(receiver, 3)
    assert [(int(delivery.body), delivery.count) for delivery in held] == [
        (0, 2),
        (1, 2),
        (2, 2),
    ]
    await receiver.close()


async def test_a_poll_that_outlives_its_receiver_hands_its_message_back(rig, proxy):
    transport = await rig.declared(GROUP, url=proxy.url)
    receiver = await rig.join(transport, LONG_LEASE, 10)
    proxy.requests.clear()
    receiving = asyncio.create_task(receiver.receive(10))
    await until(lambda: proxy.requests["ReceiveMessage"])
    receiving.cancel()
    await asyncio.wait([receiving])
    await receiver.close()
    await transport.close()
    released = []
    proxy.on_entry = lambda _, entry: released.append(entry["VisibilityTimeout"])
    other = await rig.open()
    await send(other, TOPIC, "late")
    await until(lambda: released == [0])
    await until(lambda: ready(other, 1))


CHILD = """
import asyncio, sys
from unibus import Bus

async def main():
    bus = Bus(sys.argv[1], namespace=sys.argv[2], options={"poll_wait": 20})
    @bus.subscribe("orders", group="billing", lease=600)
    async def handle(body: bytes): ...
    async with bus.running():
        await asyncio.to_thread(input)

asyncio.run(main())
"""


async def test_exit_does_not_wait_for_a_poll_nor_the_next_worker_for_a_lease(rig, proxy, namespace):
    await rig.declared(GROUP)
    polling, exited = threading.Event(), threading.Event()

    def hold_polls(request):
        if request.operation == "ReceiveMessage" and "billing" in request.target:
            polling.set()
            exited.wait(60)

    proxy.on_request = hold_polls
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", CHILD, proxy.url, namespace, stdin=asyncio.subprocess.PIPE
    )
    try:
        await until(polling.is_set)
        await asyncio.wait_for(child.communicate(b"\n"), 15)
        assert child.returncode == 0
        state_reads = proxy.forwarded["ReceiveMessage"]
    finally:
        exited.set()
        if child.returncode is None:
            child.kill()
            await child.wait()
    transport = await rig.open()
    await send(transport, TOPIC, "late")
    await until(lambda: proxy.forwarded["ReceiveMessage"] > state_reads)
    receiver = await rig.join(transport, GROUP, 10)
    assert [(d.body, d.count) for d in await take(receiver, 1)] == [(b"late", 2)]
    await receiver.close()


async def test_check_asks_only_when_there_is_no_recent_good_answer(rig, proxy):
    transport = await rig.declared(GROUP, url=proxy.url)
    proxy.requests.clear()
    await transport.check()
    assert not proxy.requests
    proxy.on_request = lambda request: not request.is_json and Refuse("InternalError", 500)
    assert all(await transport.send(TOPIC, [envelope("x")]))
    with pytest.raises(BrokerError, match=r"SNS .* InternalError"):
        await transport.check()
    proxy.on_request = lambda request: None
    await transport.check()
    proxy.requests.clear()
    await transport.check()
    assert not proxy.requests


async def test_a_pass_goes_on_after_polls_that_are_falsely_empty(rig, proxy):
    transport = await rig.declared(GROUP, url=proxy.url)
    await send(transport, SideQueue(GROUP), *range(25))
    misses = itertools.cycle([{"Messages": []}, {"Messages": []}, None])
    proxy.on_request = lambda request: request.operation == "ReceiveMessage" and next(misses)
    browser, bodies = await transport.browse(SideQueue(GROUP)), []
    while page := await browser.next(100):
        bodies += [int(entry.body) for entry in page]
    await browser.close()
    assert sorted(bodies) == list(range(25))


async def test_a_slow_pass_keeps_entries_hidden_until_it_ends(rig, proxy, plain, monkeypatch):
    monkeypatch.setattr(browsing, "MIN_HIDE", 2)
    transport = await rig.declared(GROUP, url=proxy.url)
    await send(transport, SideQueue(GROUP), *range(3))
    browser = await transport.browse(SideQueue(GROUP))
    page = await browser.next(10)
    side_queue = plain.queue(suffix="-dead")
    rival = await asyncio.to_thread(
        plain.sqs.receive_message, QueueUrl=side_queue, WaitTimeSeconds=3
    )
    assert not rival.get("Messages")
    await browser.remove(page[:1])
    await browser.close()
    assert plain.attributes(side_queue)["ApproximateNumberOfMessages"] == "2"


async def test_markers_that_a_dead_workers_pass_hides_are_found_by_the_next(rig):
    transport, markers = await rig.declared(GROUP), SideQueue(GROUP, "trial")
    await send(transport, markers, "marker")
    dying = await transport.browse(markers)
    assert await dying.next(10)
    dying._keeper.cancel()
    browser = await transport.browse(markers)
    assert [entry.body for entry in await browser.next(10)] == [b"marker"]
    await browser.close()


async def test_a_pass_ends_although_entries_keep_arriving(rig):
    transport = await rig.declared(GROUP)
    await send(transport, SideQueue(GROUP), *range(15))
    browser, bodies = await transport.browse(SideQueue(GROUP)), set()
    while page := await browser.next(100):
        bodies |= {int(entry.body) for entry in page}
        await send(transport, SideQueue(GROUP), *[-1] * 10)
    await browser.close()
    assert bodies >= set(range(15))


def visibility_changes(proxy):
    """A list that gets the timeouts of each request that changes visibility."""
    changes = []

    def note(request):
        if request.operation == "ChangeMessageVisibilityBatch":
            changes.append([entry["VisibilityTimeout"] for entry in request.entries])

    proxy.on_request = note
    return changes


async def test_a_fifo_group_is_handed_back_only_as_a_whole(rig, proxy):
    transport = await rig.declared(ORDERED_GROUP, url=proxy.url)
    await send(transport, ORDERED, *range(4), partition=1)
    receiver = await rig.join(transport, ORDERED_GROUP)
    first, running, *rest = await take(receiver, 4)
    changes = visibility_changes(proxy)
    await receiver.release([*rest, first])
    await receiver.extend([running])
    await receiver.ack([running])
    assert changes == [[31] * 4, [1] * 3]
    assert [int(delivery.body) for delivery in await take(receiver, 3)] == [0, 2, 3]


@pytest.mark.parametrize("call", ["extend", "release", "ack"])
async def test_a_receipt_that_has_run_out_is_not_used_on_another_workers_message(rig, proxy, call):
    group = replace(ORDERED_GROUP, lease=1)
    transport = await rig.declared(group, url=proxy.url)
    await send(transport, ORDERED, "x", partition=1)
    paused, rival = await rig.join(transport, group), await rig.join(transport, ORDERED_GROUP)
    stale = await take(paused, 1)
    await take(rival, 1)
    proxy.requests.clear()
    await getattr(paused, call)(stale)
    assert not proxy.requests
    assert stale[0].lost or call == "release"
