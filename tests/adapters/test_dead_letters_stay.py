"""Dead letters outlast what expires by age, and no reader is shown only some of them."""

import os
from dataclasses import replace

import nats
import pytest
from aiokafka import AIOKafkaProducer

from adapters.sqs.support import client, endpoint_of
from support.waiting import until
from unibus import Reject
from unibus._engine.consume import monitor
from unibus.driver import Busy, GroupSpec, SideQueue, TopicSpec

GROUP = GroupSpec(TopicSpec("orders"), "g")


def rejecting(bus):
    runs = []

    @bus.subscribe("orders", group="g")
    async def handle(body: bytes):
        runs.append(body)
        if body != b"mended":
            raise Reject("no")

    return runs, bus.dead_letters("orders", "g")


@pytest.fixture
def soon(monkeypatch):
    monkeypatch.setattr(monitor, "RENEW_SOON", 0.1)
    monkeypatch.setattr(monitor, "RENEW_INTERVAL", 0.5)


@pytest.mark.backends("kafka", "nats")
async def test_a_limit_is_named_until_a_declaration_lifts_it(rig):
    transport = await rig.declared(limited := replace(GROUP, dead_retention=3600))
    assert not await transport.advise(limited)
    assert "Dead letters expire" in (await transport.advise(GROUP))[0]
    await transport.declare_group(GROUP)

    async def lifted():
        return not await transport.advise(GROUP)

    await until(lifted)
    await transport.declare_group(limited)
    assert await lifted()


@pytest.mark.backends("memory", "sqlite")
async def test_a_worker_renews_the_blob_of_a_dead_letter(rig, soon, tmp_path):
    (folder := tmp_path / "blobs").mkdir()
    bus = rig.bus(blob_store=folder.as_uri(), blob_threshold=0)
    _, dead = rejecting(bus)
    async with bus.running():
        await bus.publish("orders", b"large")
        (blob,) = folder.glob("*/*")
        os.utime(blob, (0, 0))
        await until(lambda: blob.stat().st_mtime > 0)
        assert [entry.body for entry in await dead.list()] == [b"large"]


@pytest.mark.backends("sqs")
async def test_a_worker_renews_an_entry_and_its_object(rig, request, url, namespace, monkeypatch):
    (s3 := client(url, "s3")).create_bucket(Bucket=namespace)
    store = f"s3://{namespace}?region=us-east-1&endpoint={endpoint_of(url)}"
    bus, stored = rig.bus(blob_store=store, blob_threshold=0), []
    _, dead = rejecting(bus)

    def written():
        return s3.list_objects_v2(Bucket=namespace)["Contents"][0]["LastModified"]

    async def note(runtime, queue, browser, copies, replace=monitor._replace):
        stored.extend(delivery.broker_id for delivery in copies)
        await replace(runtime, queue, browser, copies)

    monkeypatch.setattr(monitor, "_replace", note)
    async with bus.running():
        await bus.publish("orders", b"large")
        first, before = written(), await until(dead.list)
    request.getfixturevalue("soon")
    async with bus.running():
        await until(lambda: stored and written() > first)
    async with bus:
        assert await dead.list() == before
    browser = await (await rig.open()).browse(SideQueue(GROUP))
    assert (await browser.next(1))[0].broker_id not in stored
    await browser.close()


@pytest.mark.backends("rabbitmq", "sqs")
async def test_a_pass_that_removes_entries_raises_if_another_hides_one(rig):
    transport = await rig.declared(GROUP)
    await rig.send(transport, SideQueue(GROUP), b"a", b"b", b"c")
    frozen = await (await rig.open()).browse(SideQueue(GROUP))
    assert len(await frozen.next(1)) == 1

    async def purge():
        browser = await transport.browse(SideQueue(GROUP))
        try:
            while entries := await browser.next(10):
                await browser.remove(entries)
        finally:
            await browser.close()

    with pytest.raises(Busy, match="Another reader"):
        await purge()
    await frozen.close()
    await purge()
    assert (await transport.stats(GROUP)).dead == 0


@pytest.mark.backends("rabbitmq")
async def test_of_two_passes_that_begin_together_the_short_one_raises(rig):
    transport = await rig.declared(GROUP)
    await rig.send(transport, SideQueue(GROUP), b"a", b"b")
    one, other = [await transport.browse(SideQueue(GROUP)) for _ in range(2)]
    assert [len(await browser.next(1)) for browser in (one, other)] == [1, 1]
    with pytest.raises(Busy, match="Another reader"):
        await one.next(1)
    for browser in (one, other):
        await browser.close()


@pytest.mark.backends("kafka", "nats")
async def test_a_message_too_large_to_copy_is_kept_in_part_and_never_run_so(rig, url):
    bus = rig.bus()
    runs, dead = rejecting(bus)
    async with bus.running():
        (resource,) = (await rig.open()).plan(GROUP.topic)[:1]
        if url.startswith("kafka"):
            body, least = b"0123456789" * 2_000_000, 7 * 2**20
            settings = {"compression_type": "gzip", "max_request_size": 2**25}
            servers = url.removeprefix("kafka://")
            async with AIOKafkaProducer(bootstrap_servers=servers, **settings) as plain:
                await plain.send_and_wait(resource.name, body)
        else:
            async with await nats.connect(url) as plain:
                body, least = os.urandom(plain.max_payload), plain.max_payload - 16_384
                await plain.jetstream().publish(resource.settings["subjects"][0], body)
        (entry,) = await until(dead.list)
        assert len(entry.body) >= least and body.startswith(entry.body)
        assert f"Truncated: with {len(body):,} bytes" in entry.error
        await dead.redrive(transform=lambda _: b"mended")
        await until(lambda: b"mended" in runs)
    assert set(runs) <= {body, b"mended"}


@pytest.mark.backends("memory")
async def test_a_truncated_message_that_is_redriven_unmended_does_not_run(rig):
    bus = rig.bus()
    runs, dead = rejecting(bus)
    async with bus.running():
        await rig.send(await rig.open(), GROUP, b"par", headers={"unibus-truncated": "4"})
        for _ in range(2):
            assert (await until(dead.list))[0].error.startswith("Truncated")
            await dead.redrive()
    assert not runs
