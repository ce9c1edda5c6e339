"""Format version 1, and the bookkeeping behind a commit. Nothing here needs a broker."""

import random
from types import SimpleNamespace

import pytest
from aiokafka import TopicPartition

from unibus import Bus, ConfigError
from unibus.driver import Config, GroupSpec, TopicSpec, Url
from unibus_kafka.client.identity import succeeds
from unibus_kafka.names import SLACK, park
from unibus_kafka.partition import MAX_GAP, Partition
from unibus_kafka.progress import Progress
from unibus_kafka.settings import KafkaOptions
from unibus_kafka.transport import KafkaTransport
from unibus_kafka.wire import decode_due, decode_headers, encode_due, encode_headers


def transport(namespace="shop", url="kafka://127.0.0.1", resources=None, **options):
    return KafkaTransport(
        Config(
            url=Url.parse(url),
            namespace=namespace,
            options=KafkaOptions(**options),
            resources=resources or {},
        )
    )


def planned(namespace, topic, group, **spec):
    topic = TopicSpec(topic, **spec)
    plan = transport(namespace).plan
    return [resource.name for resource in (*plan(topic), *plan(GroupSpec(topic, group)))]


def test_resource_names_are_pinned():
    topic = "shop.order.placed-f5103d46c908"
    group = f"{topic}..billing-ed906e7358e0"
    side_queues = [f"{group}.dead", f"{group}.trial"]
    assert planned("shop", "order.placed", "billing") == [
        topic,
        group,
        f"{group}.retry",
        *side_queues,
    ]
    assert planned("shop", "order.placed", "billing", ordered=True)[2] == f"{group}.redrive"


def test_names_stay_distinct_where_kafka_would_confuse_them():
    words = ["a.b", "a_b", "a-b", "A.b", "a", "b.c", "c", "x" * 200, "x" * 199 + "y"]
    plans = [planned(n, t, g) for n in words for t in words for g in words]
    names = {name for plan in plans for name in plan}
    assert len({name.replace("_", ".").lower() for name in names}) == 9**2 + 4 * 9**3
    assert max(map(len, names)) <= 249


def test_headers_are_pinned():
    headers = {"ce-id": "1", "content-type": "a/b", "Näme": "é", "empty": "", "ce_id": "mine"}
    wire = [
        ("ce_id", b"1"),
        ("content-type", b"a/b"),
        ("Näme", b"\xc3\xa9"),
        ("empty", b""),
        ("unibus-folded", b'{"ce_id":"mine"}'),
    ]
    assert encode_headers(headers) == wire
    assert decode_headers([*wire, ("unibus-due", b"5")], None) == headers
    assert encode_due(1.2341) == ("unibus-due", b"1235")


def test_any_text_survives_as_a_header():
    headers = {"a": "\ud800", "unibus-due": "1", "unibus-folded": "{}", "b": "\0\n"}
    assert decode_headers(encode_headers(headers), None) == headers


def test_odd_foreign_headers_become_text():
    pairs = [("null", None), ("binary", b"\xff"), ("twice", b"1"), ("twice", b"2")]
    expected = {"null": "", "binary": "\\xff", "twice": "2", "ce-partitionkey": "k\udcfe"}
    assert decode_headers(pairs, b"k\xfe") == expected
    assert decode_due([("unibus-due", b"soon")]) == 0


def test_retry_tiers_are_pinned():
    waits = [-1, 0.3, 0.7, 1.2, 3, 5, 20, 100, 600, 86_400]
    assert [park(wait, 0) for wait in waits] == [
        *[(0, 0), (1, 0.3), (2, 0.7), (3, 1.2), (3, 1.5)],
        *[(4, 4.5), (5, 16.5), (6, 64.5), (7, 512.5), (8, 4096.5)],
    ]


def test_no_parked_record_holds_up_a_later_one_for_long():
    rng, latest, now = random.Random(1), {}, 0.0
    for _ in range(5000):
        now += rng.random() / 10
        not_before = now + 10 ** rng.uniform(-2, 5)
        partition, due = park(not_before, now)
        latest[partition] = max(due, latest.get(partition, 0))
        assert due <= not_before
        assert latest[partition] <= due + SLACK + 1e-6


def test_commit_metadata_is_pinned():
    progress = Progress(10, held=30, busy=3, done=[(11, 14), (16, 17)], crashes={20: 2})
    text = '{"unibus":1,"at":10,"held":30,"busy":3,"done":[1,3,2,1],"crashes":[[20,2]]}'
    assert progress.dump() == (10, text)
    assert Progress.load(10, text) == progress
    assert Progress.load(4, text) == Progress(4)


def test_a_commit_is_void_only_for_another_topic_of_the_same_cluster():
    text = '{"unibus":1,"at":3,"topic":"cluster/old"}'
    assert Progress(3, topic="cluster/old").dump() == (3, text)
    stored = Progress.load(3, text).topic
    assert succeeds("cluster/new", stored)
    assert not any(succeeds(now, stored) for now in ("cluster/old", "mirror/new", ""))
    assert not succeeds("cluster/new", "")


@pytest.mark.parametrize("text", [None, "", "x", "[]", '{"unibus":1,"at":7,"done":[1,-2]}'])
def test_other_commit_metadata_says_nothing(text):
    assert Progress.load(7, text) == Progress(7)


def test_commit_metadata_forgets_the_latest_ranges_to_fit():
    done = [(n * 10**6 + 1, n * 10**6 + 10**5) for n in range(2000)]
    offset, text = Progress(0, done=done).dump()
    kept = Progress.load(offset, text).done
    assert len(text) <= 4096
    assert kept and kept == done[: len(kept)]


def records(offsets):
    fields = {"topic": "t", "partition": 0, "timestamp": 0, "key": None, "value": b""}
    return [
        SimpleNamespace(offset=n, serialized_value_size=0, headers=[], **fields) for n in offsets
    ]


def owner(progress, log):
    tp = TopicPartition("t", 0)
    partition = Partition(tp, progress, ordered=False, retries=False, share=2**20)
    partition.add(records(n for n in log if n >= progress.offset))
    return partition


@pytest.mark.parametrize("seed", range(20))
def test_hand_overs_repeat_nothing_finished_and_skip_nothing(seed):
    rng = random.Random(seed)
    log = sorted(rng.sample(range(400), 300))
    progress, finished = Progress(0), []
    while len(finished) < len(log):
        partition, held = owner(progress, log), []
        for _ in range(rng.randrange(1, 8)):
            if partition.buffer:
                held += partition.take(rng.randrange(1, 20), 0)
            rng.shuffle(held)
            for _ in range(rng.randrange(len(held) + 1)):
                delivery = held.pop()
                if rng.random() < 0.2:
                    partition.put_back([delivery])
                else:
                    finished.append(delivery.offset)
                    partition.finish([delivery])
        progress = Progress.load(*partition.snapshot(leaving=True).dump())
    assert sorted(finished) == log


def test_handing_out_stops_far_ahead_of_an_unfinished_record():
    partition = owner(Progress(0), [0, MAX_GAP - 1, MAX_GAP])
    held = partition.take(3, 0)
    assert len(held) == 2
    partition.finish([held[0]])
    held += partition.take(3, 0)
    assert len(held) == 3


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"url": "kafka://127.0.0.1/orders"}, "no path"),
        ({"url": "kafka://ann@127.0.0.1"}, "needs a user name and a password"),
        ({"sasl": "oauthbearer"}, "exactly one of"),
        ({"sasl": "plain", "token": "t"}, "needs sasl=OAUTHBEARER"),
        ({"sasl_extensions": "a=b"}, "needs a token"),
        ({"topics": {"orders": {"partitioner": "crc32"}}}, "for bound topics"),
        ({"resources": {"orders": "a b"}}, "not a Kafka topic name"),
    ],
)
def test_settings_that_cannot_work_name_the_cause(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        transport(**settings)


def test_a_topic_setting_that_would_break_a_promise_is_refused():
    with pytest.raises(ConfigError, match="compaction would drop messages"):
        Bus("kafka://127.0.0.1", options={"topic_settings": {"cleanup.policy": "compact"}})
