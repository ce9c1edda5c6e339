"""Format version 1 of the wire. A change here breaks messages that are stored in brokers."""

import base64
import json
import random
import re

import pytest

from support.waiting import until
from unibus import Bus, Message, PublishRefused, Retry, Topic
from unibus._api.routing import filter_for
from unibus._api.topic import reply_topic
from unibus._codec.wire import identity
from unibus.bus import engine_of
from unibus.driver import (
    Envelope,
    GroupSpec,
    SideQueue,
    TopicSpec,
    digest,
    fold_headers,
    partition_for,
    unfold_headers,
)
from unibus_memory.transport import MemoryTransport

TIME = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z"


def shape(headers):
    return {n: re.sub("[0-9a-f]{32}", "ID", re.sub(TIME, "TIME", v)) for n, v in headers.items()}


async def inject(bus, destination, body, headers):
    (error,) = (
        await engine_of(bus).runtime().publisher.send(destination, [Envelope(body, headers, "t")])
    )
    assert error is None


async def test_a_message_its_retry_its_dead_letter_and_its_redrive(bus, monkeypatch):
    sent, send = [], MemoryTransport.send

    async def record(self, destination, batch):
        sent.extend(batch)
        return await send(self, destination, batch)

    monkeypatch.setattr(MemoryTransport, "send", record)
    bus.subscribe("a.b", group="g", retry=Retry(2, delay=0.01))(lambda value: 1 / 0)
    async with bus.running():
        user = {"Tenant": "é", "ce-id": "mine"}
        options = {"route": "x.y", "priority": 5, "ttl": 600}
        await bus.publish("a.b", {"n": 1}, id="1", key="k", headers=user, **options)
        await until(lambda: bus.dead_letters("a.b", "g").list())
    async with bus:
        await bus.dead_letters("a.b", "g").redrive()
    base = {
        "ce-specversion": "1.0",
        "ce-id": "1",
        "ce-source": "/unibus",
        "ce-type": "a.b",
        "ce-time": "TIME",
        "content-type": "application/json",
        "ce-partitionkey": "k",
        "unibus-route": "x.y",
        "unibus-priority": "5",
        "Tenant": "é",
        "unibus-user": '{"ce-id":"mine"}',
    }
    expiring = base | {"unibus-expires": "TIME"}
    first, retry, dead, redriven = [shape(envelope.headers) for envelope in sent]
    assert dead.pop("unibus-traceback").endswith("ZeroDivisionError: division by zero\n")
    assert first == expiring
    assert retry == expiring | {"unibus-attempt": "2", "unibus-not-before": "TIME"}
    assert dead == expiring | {
        "unibus-attempt": "2",
        "unibus-entry": "ID",
        "unibus-failed-at": "TIME",
        "unibus-error": "ZeroDivisionError: division by zero",
    }
    assert redriven == base | {"unibus-redrive": "ID"}
    assert {envelope.body for envelope in sent} == {b'{"n":1}'}
    assert len({envelope.token for envelope in sent}) == 4
    assert [(e.route, e.priority) for e in (sent[1], sent[3])] == [("x.y", 5)] * 2


def test_hashes_and_derived_names():
    assert digest("a", "b") == "59b271ae1bbcb1d3"
    assert identity("n", "t", "g", "/s", "1") == (
        "f177fbefcf405f299b4af649c59ebeb18c2a9e3345b6879ced16f5cdd85578e9"
    )
    assert reply_topic("prices").name == f"prices.replies-{digest('prices')}"


def test_partitions_agree_with_kafkas_client():
    from aiokafka.partitioner import murmur2

    chance = random.Random(1)
    for length in range(200):
        key = "".join(chance.choices("abc019é😀", k=length % 23))
        assert partition_for(key, 1009) == (murmur2(key.encode()) & 0x7FFFFFFF) % 1009


def test_folded_headers_come_back_whatever_the_broker_carries():
    chance = random.Random(2)
    for _ in range(200):
        headers = {f"h{n}": chance.choice(["", "a", "é\n"]) for n in range(chance.randrange(15))}
        folded = fold_headers(headers, lambda name, value: value == "a", limit=3)
        assert len(folded) <= 3 and all(value.isascii() for value in folded.values())
        assert unfold_headers(folded) == headers


EVENT = {"specversion": "1.0", "id": "e1", "source": "/s", "type": "t", "subject": "x"}


@pytest.mark.parametrize(
    ("event", "payload"),
    [
        (EVENT | {"data": {"n": 1}}, {"n": 1}),
        (EVENT | {"data": "text", "datacontenttype": "text/plain"}, b"text"),
        (
            EVENT | {"data_base64": base64.b64encode(b"\xff").decode(), "datacontenttype": "a/b"},
            b"\xff",
        ),
    ],
)
async def test_a_structured_cloudevent_is_unwrapped_also_on_a_retry(bus, event, payload):
    got = []

    @bus.subscribe("t", group="g", retry=Retry(2, delay=0.01))
    async def handler(message: Message):
        got.append((message.id, message.source, message.headers, message.payload))
        raise ValueError

    async with bus.running():
        await inject(bus, TopicSpec("t"), json.dumps(event).encode(), {})
        (entry,) = await until(lambda: bus.dead_letters("t", "g").list())
    assert got == [("e1", "/s", {"ce-subject": "x"}, payload)] * 2
    assert json.loads(entry.body) == event


async def test_a_message_that_needs_a_newer_feature_is_dead_lettered_unread(bus):
    got = []
    bus.subscribe("t", group="g")(got.append)
    async with bus.running():
        await inject(bus, TopicSpec("t"), b"1", {"unibus-requires": "compression"})
        (entry,) = await until(lambda: bus.dead_letters("t", "g").list())
    assert "'compression'" in entry.error and got == []


async def test_nonsense_in_metadata_harms_neither_the_worker_nor_the_message(bus):
    got = []
    bus.subscribe("t", group="g")(got.append)
    names = ["ce-time", *(f"unibus-{n}" for n in ("attempt", "not-before", "user", "expires"))]
    values = ["", "²", "[1]", "9" * 5000, "0001-01-01T00:00:00+23:59"]
    async with bus.running():
        for value in values:
            await inject(bus, TopicSpec("t"), b"1", dict.fromkeys(names[:4], value))
        await inject(bus, TopicSpec("t"), b"1", dict.fromkeys(names, "soon"))
        await until(lambda: len(got) == len(values) + 1)


async def test_an_entry_that_the_broker_put_in_the_dead_letters_can_be_redriven(bus):
    got = []
    bus.subscribe("t", group="g")(got.append)
    async with bus.running():
        await inject(bus, SideQueue(GroupSpec(TopicSpec("t"), "g")), b"1", {})
        (entry,) = await bus.dead_letters("t", "g").list()
        assert (entry.attempts, entry.error.partition(":")[0]) == (0, "Undeliverable")
        assert await bus.dead_letters("t", "g").redrive([entry.entry_id]) == 1
        await until(lambda: got == [1])


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        ("#", ["", "a", "a.b"], []),
        ("*", ["a"], ["", "a.b"]),
        ("a.#", ["a", "a.b.c"], ["ab", "b.a"]),
        ("a.#.z", ["a.z", "a.z.z", "a.b.c.z"], ["a", "a.z.b"]),
        ("#.*.*", ["a.b", "a.b.c"], ["a"]),
    ],
)
def test_route_patterns(pattern, matching, other):
    accepts = filter_for(pattern, None)
    assert [route for route in matching + other if accepts({"unibus-route": route})] == matching


class TestLargePayloads:
    @pytest.fixture
    def store(self, tmp_path):
        (tmp_path / "store").mkdir()
        return tmp_path / "store"

    @pytest.fixture
    def bus(self, memory_url, store):
        bus = Bus(memory_url, blob_store=store.as_uri(), blob_threshold=4)
        bus.got = []
        bus.subscribe(Topic("t", str), group="g")(bus.got.append)
        return bus

    async def test_a_changed_or_missing_body_is_dead_lettered(self, bus, store):
        async with bus:
            await bus.publish_many("t", ["changed", "missing", "ok"])
        changed, missing = sorted(store.glob("default/*"), key=lambda path: path.read_bytes())
        changed.write_bytes(b'"CHANGED"')
        missing.unlink()

        async def both_dead():
            return (await bus.stats("t", "g")).dead == 2

        async with bus.running():
            await until(both_dead)
            errors = [entry.error for entry in await bus.dead_letters("t", "g").list()]
        assert bus.got == ["ok"]
        assert sorted("checksum" in error for error in errors) == [False, True]

    async def test_a_reference_cannot_point_outside_the_store(self, bus, store, tmp_path):
        (tmp_path / "private").write_text('"private"')
        reference = f"../../private;size=9;sha256={'0' * 64}"
        async with bus.running():
            await inject(
                bus, TopicSpec("t"), b"", {"unibus-requires": "blob", "unibus-blob": reference}
            )
            (entry,) = await until(lambda: bus.dead_letters("t", "g").list())
        assert "malformed" in entry.error and entry.body == b""

    async def test_messages_wait_while_the_store_is_away(self, bus, store, tmp_path):
        async with bus:
            await bus.publish("t", "waits")
        store.rename(tmp_path / "away")

        async def unhealthy():
            return "blob store" in (await bus.health()).reasons

        async with bus.running():
            await until(unhealthy)
            (tmp_path / "away").rename(store)
            await until(lambda: bus.got == ["waits"])

    async def test_a_bare_mount_point_is_an_outage_and_is_not_written_to(self, bus, store):
        async with bus:
            await bus.publish("t", "waits")
            volume = store.rename(store.with_name("volume"))
            store.mkdir()
            with pytest.raises(PublishRefused, match="not mounted"):
                await bus.publish("t", "refused")

        async def reason():
            return (await bus.health()).reasons.get("blob store")

        async with bus.running():
            assert "not mounted" in await until(reason)
            store.rmdir()
            volume.rename(store)
            await until(lambda: bus.got == ["waits"])
            assert (await bus.stats("t", "g")).dead == 0

    async def test_a_new_publisher_knows_a_mount_point_from_fstab(self, bus, store, monkeypatch):
        fstab = store.with_name("fstab")
        fstab.write_text(f"# Volumes\n\n/dev/a / ext4 rw 0 1\nnas:/blobs\t{store} nfs rw 0 0\n")
        monkeypatch.setattr("unibus._stores.folder.FSTAB", fstab)
        async with bus:
            with pytest.raises(PublishRefused, match="not mounted"):
                await bus.publish("t", "refused")
            assert not list(store.iterdir())
            (store / "default").mkdir()
            await bus.publish("t", "accepted")

    async def test_a_worker_without_the_store_dead_letters_rather_than_misreads(self, bus):
        worker = Bus(bus.url)
        worker.subscribe("t", group="g")(bus.got.append)
        async with bus, worker.running():
            await bus.publish("t", "large")
            (entry,) = await until(lambda: worker.dead_letters("t", "g").list())
        assert "blob_store" in entry.error and bus.got == []
