"""Finding a message, and mending it from an edited export."""

import gzip
import json
import tracemalloc

import pytest

from unibus import Outgoing
from unibus._codec.labels import JsonBytes
from unibus._util import files

GROUP = "orders", "billing"
APP = """
    from pydantic import BaseModel
    from unibus import Bus

    class Order(BaseModel):
        n: int

    bus = Bus()

    @bus.subscribe("orders", group="billing")
    def bill(order: Order): ...
"""


@pytest.fixture
def records(unibus, billing):
    items = [Outgoing({"n": -1}, id="a", key="k1"), Outgoing({"n": -2}, id="b", key="k2")]
    billing.bury([(item, "negative") for item in items])
    return sorted(unibus("dlq", "export", *GROUP).records, key=lambda record: record["id"])


@pytest.fixture
def redrive(unibus, folder):
    def redrive(content, *options):
        data = content if isinstance(content, bytes) else lines(content).encode()
        (folder / "edited.jsonl").write_bytes(data)
        return unibus("dlq", "redrive", *GROUP, "--file", "edited.jsonl", *options)

    return redrive


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.mark.parametrize(
    "save",
    [
        lambda records: lines(records).encode(),
        lambda records: lines(records).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda records: lines(records).encode("utf-16"),
        lambda records: json.dumps(records, indent=2).encode(),
    ],
)
def test_an_edited_export_is_redriven_however_it_was_saved(records, redrive, billing, save):
    records[0]["body"] = '{"n":1,"name":"Zoë"}'
    assert "Redrove 2 dead letters of orders/billing, 1 with a new" in redrive(save(records)).out
    taken = {message.key: message for message in billing.take()}
    assert (taken["k1"].body.decode(), taken["k1"].edited_from) == (records[0]["body"], "a")
    assert (taken["k2"].id, taken["k2"].edited_from) == ("b", None)
    assert "An entry is gone" in redrive(records).error


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"body": '{"n":'}, "new body of 'b' is invalid"),
        ({"body": '{"n":"many"}'}, "new body of 'b' is invalid"),
        ({"body": {"n": 2}}, 'line 2, has a "body" that is not a string'),
        ({"body": ""}, "new body of 'b' is empty"),
        ({"key": "other"}, "changes its key"),
        ({"body_encoding": "base64"}, "not base64"),
    ],
)
def test_one_bad_record_sends_nothing(unibus, write, records, redrive, billing, change, said):
    write("app.py", APP)
    assert said in redrive([records[0], records[1] | change], "--app", "app:bus").error
    assert billing.take() == [] and len(unibus("dlq", "export", *GROUP).records) == 2


def test_an_emptied_body_is_refused_without_a_model_too(unibus, records, redrive):
    assert "is empty, which is not JSON" in redrive([records[0] | {"body": ""}]).error
    assert sorted(unibus("dlq", "export", *GROUP).records, key=lambda r: r["id"]) == records


@pytest.mark.parametrize("chunk", [1, 7, 2**19])
def test_records_and_faults_are_found_wherever_a_read_ends(records, redrive, monkeypatch, chunk):
    monkeypatch.setattr(files, "_CHUNK", chunk)
    records[0] |= {"body": '"😀"', "extra": [False, None, -1.5e-9]}
    assert "2 dead letters" in redrive(json.dumps(records).encode("utf-16"), "--dry-run").out
    good = lines(records).encode()
    assert "line 3, column 9, is not JSON" in redrive(good + b'  {"a": oops}').error
    assert f"not valid UTF-8 at byte {len(good)}" in redrive(good + b"\xff").error


def test_memory_does_not_follow_the_size_of_the_file(unibus, billing, folder):
    with (folder / "large.jsonl").open("w") as file:
        file.writelines(lines([{"entry_id": str(n), "body": "x" * 10**5}]) for n in range(400))
    tracemalloc.start()
    try:
        assert "400 records" in unibus("dlq", "redrive", *GROUP, "--file", "large.jsonl").error
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_a_record_past_the_limit_is_refused(records, redrive, monkeypatch):
    monkeypatch.setenv("UNIBUS_MAX_BODY_BYTES", "100000")
    error = redrive(lines(records).encode() + b'{"body": "' + b"x" * 10**7).error
    assert "line 3, has a record that is over the limit of 800,000" in error


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["dlq", "redrive", *GROUP, "--file", "/dev/zero"], "line 1, column 1, is not JSON"),
        (["publish", "orders", "--file", "/dev/zero"], "over the limit"),
        (["schema", "check", "/dev/zero", "app:bus"], "over the limit"),
    ],
)
def test_an_endless_file_is_refused(unibus, billing, command, said):
    assert said in unibus(*command).error


def test_an_endless_settings_file_is_refused(unibus, monkeypatch):
    monkeypatch.setenv("UNIBUS_CONFIG", "/dev/zero")
    assert "over the limit" in unibus("ls").error


def test_a_gzip_body_is_edited_as_text(unibus, billing, redrive):
    packed = JsonBytes(gzip.compress(b'{"n":-1}'))
    billing.bury([(Outgoing(packed, id="z", headers={"Content-Encoding": "gzip"}), "negative")])
    [record] = unibus("dlq", "export", *GROUP, "--decompress").records
    assert "0 with a new body" in redrive([record], "--dry-run").out
    redrive([record | {"body": record["body"].replace("-1", "1")}])
    assert [(m.body, dict(m.headers)) for m in billing.take()] == [(b'{"n":1}', {})]


def test_find_and_dlq_pick_by_key_or_id(unibus, records):
    found = unibus("find", "--key", "k2", "--json").records
    assert [(r["kind"], r["id"]) for r in found if "id" in r] == [("published", "b"), ("dead", "b")]
    assert [r["problem"] for r in found if r["kind"] == "searched"] == [None, None]
    assert "Reject: negative" in unibus("find", *GROUP, "--id", "a", "--no-history").out
    assert "Not " in unibus("find", *GROUP, "--id", "a", "--timeout", "1ms").err
    assert [r["id"] for r in unibus("dlq", "list", *GROUP, "--key", "k1", "--json").records] == [
        "a"
    ]
    assert "orders" in unibus("find", "ordrs", "--id", "a").error
    assert "--key is empty" in unibus("dlq", "purge", *GROUP, "--key", "", "--yes").error
