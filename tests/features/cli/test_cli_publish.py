import asyncio
import codecs
import json
import os
import signal
import subprocess
import sys

import pytest

from support.waiting import until, until_sync
from unibus import Bus, Topic
from unibus._codec import wire
from unibus._util import files as reader
from unibus.bus import engine_of
from unibus_sqlite import ADAPTER

LINES = ['{"b": 1.50,  "a": "é\u2028😀"}', "[1e3, 12345678901234567890123]", '"\\u0041"', "null"]


def test_one_message_goes_out_with_its_key_id_and_headers(unibus, billing):
    result = unibus(
        *("publish", "orders", '{"n": 1}', "--key", "k", "--id", "order-1"),
        *("--header", "Sum=a=b", "--header", "Empty="),
    )
    (message,) = billing.take()
    assert (result.status, result.out, result.err) == (0, "order-1\n", "")
    assert (message.body, message.key, message.id) == (b'{"n": 1}', "k", "order-1")
    assert message.headers == {"Sum": "a=b", "Empty": ""}


@pytest.mark.parametrize(
    "data",
    [
        pytest.param("\n".join(LINES).encode(), id="no final newline"),
        pytest.param(codecs.BOM_UTF8 + "\r\n".join([*LINES, ""]).encode(), id="BOM and CRLF"),
        pytest.param("\r".join(LINES).encode(), id="CR"),
        pytest.param(" \t\n\n  ".join(["", *LINES, ""]).encode(), id="blank lines and padding"),
        pytest.param("".join(f"\ufeff{line}\n" for line in LINES).encode(), id="joined files"),
        pytest.param("\r\n".join(LINES).encode("utf-16"), id="UTF-16"),
        pytest.param("\n".join(LINES).encode("utf-16-be"), id="UTF-16 without a BOM"),
    ],
)
@pytest.mark.parametrize("chunk", [3, 2**19])
def test_lines_go_out_byte_for_byte_however_the_file_was_saved(
    unibus, billing, folder, monkeypatch, data, chunk
):
    monkeypatch.setattr(reader, "_CHUNK", chunk)
    (folder / "in.jsonl").write_bytes(data)
    result = unibus("publish", "orders", "--file", "in.jsonl", "--json")
    assert (result.records, result.err) == ([{"topic": "orders", "sent": 4}], "")
    assert sorted(m.body for m in billing.take()) == sorted(line.encode() for line in LINES)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        pytest.param(b'{"n": }', "is not JSON", id="not JSON"),
        pytest.param(b"{", "in a file one line", id="indented JSON"),
        pytest.param(b'{"n": NaN}', "NaN", id="NaN"),
        pytest.param(b'{"n": "caf\xe9"}', "not valid UTF-8", id="Latin-1"),
        pytest.param(b"[" * 5000 + b"]" * 5000, "nested too deeply", id="deep"),
        pytest.param(b'{"other": 1}', 'no field "n"', id="no key"),
        pytest.param(b'{"n": null}', "neither text nor a whole number", id="null key"),
        pytest.param(b'{"n": ""}', "The key has 0 bytes", id="empty key"),
    ],
)
def test_a_bad_line_stops_a_file_after_exactly_the_lines_before_it(
    unibus, billing, folder, line, cause
):
    good = [b'{"n": %d}' % n for n in range(520)]
    (folder / "in.jsonl").write_bytes(b"\r\n".join([b"", *good, line, b'{"n": -1}']))
    error = unibus("publish", "orders", "--file", "in.jsonl", "--key-field", "n").error
    assert "Line 522 " in error and cause in error and "Sent the 520 messages before it" in error
    assert sorted(message.body for message in billing.take()) == sorted(good)


@pytest.mark.parametrize("excess", [-100, 2**21], ids=["just too large", "endless"])
def test_a_line_over_the_limit_stops_a_file_in_the_same_way(unibus, billing, folder, excess):
    limit = ADAPTER.capabilities.max_message_bytes
    (folder / "in.jsonl").write_bytes(b'1\n2\n"%s"\n4\n' % (b"x" * (limit + excess)))
    error = unibus("publish", "orders", "--file", "in.jsonl").error
    assert "Line 3 " in error and "limit" in error and "Sent the 2 messages before it" in error
    assert sorted(message.body for message in billing.take()) == [b"1", b"2"]


def test_an_ordered_topic_gets_the_lines_of_each_key_in_order(unibus, group_on, write):
    group = group_on(Topic("orders", ordered=True))
    write("in.jsonl", "\n".join(json.dumps({"by": {"id": n % 7}, "n": n}) for n in range(530)))
    assert "--key-field" in unibus("publish", "orders", "--file", "in.jsonl").error
    assert unibus("publish", "orders", "--file", "in.jsonl", "--key-field", "by.id").status == 0
    taken = group.take()
    for key in range(7):
        numbers = [json.loads(m.body)["n"] for m in taken if m.key == str(key)]
        assert numbers == list(range(key, 530, 7))


def test_a_slow_pipe_is_sent_line_by_line_and_can_be_interrupted(unibus, billing, spawn):
    process = spawn("publish", "orders", "--file", "-")
    for sent in (1, 2):
        process.stdin.write(b"1\n")
        process.stdin.flush()
        until_sync(
            lambda n=sent: unibus("stats", "orders", "billing", "--json").records[0]["ready"] == n
        )
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert process.err.startswith("Interrupted. Sent ") and len(process.err.splitlines()) == 1


def test_progress_is_drawn_on_standard_error_alone(billing, write):
    write("in.jsonl", "1\n2\n")
    screen, device = os.openpty()
    command = [sys.executable, "-m", "unibus", "publish", "orders", "--file", "in.jsonl"]
    environment = os.environ | {"TERM": "xterm"}
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=device, env=environment)
    drawn = os.read(screen, 65536)
    os.close(screen)
    os.close(device)
    assert done.stdout == b"Sent 2 messages to orders.\n"
    assert b" sent" in drawn


def test_a_route_a_delay_a_time_to_live_and_a_priority_reach_the_message(unibus, billing):
    options = "--route", "eu.de", "--delay", "1h", "--ttl", "5m", "--priority", 7
    assert unibus("publish", "orders", "1", *options).status == 0

    async def stored():
        async with Bus() as bus:
            connection = engine_of(bus).runtime()
            group = await connection.group("orders", "billing")
            receiver = await connection.connection.transport.receiver(group, 1)
            (delivery,) = await receiver.receive(1)
            await receiver.close()
            return delivery.headers

    headers = asyncio.run(stored())
    sent, due, expires = (
        wire.parse_time(headers[name]) for name in (wire.TIME, wire.NOT_BEFORE, wire.EXPIRES)
    )
    assert (headers[wire.ROUTE], headers[wire.PRIORITY]) == ("eu.de", "7")
    assert (due - sent).total_seconds() == pytest.approx(3600, abs=60)
    assert (expires - due).total_seconds() == pytest.approx(300, abs=1)


def test_a_new_topic_is_pointed_out(unibus, caplog):
    result = unibus("publish", "odrers", "1")
    assert result.status == 0 and "never had a group" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["orders"], "--file"),
        (["orders", "{n: 1}"], "The payload is not JSON"),
        (["orders", "1", "--header", "a"], "NAME=VALUE"),
        (["orders", "1", "--header", "unibus-x=1"], "reserved"),
        (["orders", "1", "--delay", "soon"], "--delay"),
        (["orders", "--file", "absent"], "No such file"),
        (["orders", "--file", "."], "directory"),
        (["my orders", "1"], "topic name"),
        (["orders", "1", "--url", "kafak://localhost"], '"kafka"'),
        (["orders", "1", "--nonsense"], "unibus publish --help"),
    ],
)
def test_a_wrong_command_line_gets_a_short_error(unibus, arguments, cause):
    assert cause in unibus("publish", *arguments).error


async def test_a_slot_is_taken_and_cancelled(unibus):
    bus, seen = Bus(), []

    @bus.subscribe("numbers", group="g", concurrency=1)
    async def keep(number: int):
        seen.append(number)

    async with bus:
        for number, slot in enumerate("aabc"):
            await asyncio.to_thread(unibus, "publish", "numbers", number, "--slot", slot)
        assert (await asyncio.to_thread(unibus, "cancel", "numbers", "b")).status == 0
        assert "no topic" in (await asyncio.to_thread(unibus, "cancel", "numbres", "c")).error
        async with bus.running():
            await until(lambda: 3 in seen)
    assert seen == [1, 3]
