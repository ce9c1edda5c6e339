"""The commands together, on every backend that processes can share."""

import json
import random
import subprocess
import sys

import pytest

from support.waiting import until_sync
from unibus import Outgoing

APP = """
    import os
    from unibus import Bus, Message, Reject

    bus = Bus()

    def keep(message: Message[object]):
        if message.payload == "poison" and message.group == "a" and not os.path.exists("cured"):
            raise Reject("poisoned")
        with open(f"{message.group}-{message.id}.got", "wb") as file:
            file.write(message.body)

    for group in "ab":
        bus.subscribe("events", group=group)(keep)
"""


def nested(chance, depth):
    if not depth:
        return chance.choice([None, True, 2**70, -1.5e-9, "", 'naïve "😀"\n\u2028\uffff' * 4])
    return {f"k{n}": [nested(chance, depth - 1)] for n in range(chance.randint(2, 4))}


@pytest.mark.backends("sqlite", "rabbitmq", "kafka", "nats", "sqs", "postgres")
@pytest.mark.slow
def test_an_operator_can_do_the_same_everywhere(url, unibus, spawn, write, folder, monkeypatch):
    monkeypatch.setenv("UNIBUS_URL", url)
    chance = random.Random(7)
    lines = [json.dumps(nested(chance, 5), ensure_ascii=False).encode() for _ in range(30)]
    (folder / "in.jsonl").write_bytes(b"\n".join([*lines, b'"poison"']))
    write("app.py", APP)

    def got(group):
        return sorted(path.read_bytes() for path in folder.glob(f"{group}-*.got"))

    def counts(field):
        return [row[field] for row in unibus("stats", "--app", "app:bus", "--json").records]

    assert unibus("declare", "app:bus").status == 0
    tail = spawn("tail", "events", "--json", "--count", 31)
    tail.says("Listening")
    assert unibus("publish", "events", "--file", "in.jsonl", "--json").records[0]["sent"] == 31
    until_sync(lambda: counts("ready") == [31, 31])
    workers = [spawn("run", "app:bus", "--group", group) for group in "ab"]

    everything = sorted([*lines, b'"poison"'])
    assert tail.wait(90) == 0, tail.err
    assert sorted(json.loads(x)["body"].encode() for x in tail.out.splitlines()) == everything
    until_sync(lambda: got("a") == sorted(lines) and got("b") == everything)

    (entry,) = until_sync(lambda: unibus("dlq", "list", "events", "a", "--json").records)
    assert (entry["body"], entry["error"]) == ('"poison"', "Reject: poisoned")
    until_sync(lambda: counts("dead") == [1, 0])
    (folder / "cured").touch()
    assert unibus("dlq", "redrive", "events", "a", entry["id"], "--json").records[0]["count"] == 1
    until_sync(lambda: got("a") == everything)
    for worker in workers:
        worker.terminate()
    assert [worker.wait(90) for worker in workers] == [0, 0]

    doctor = unibus("doctor")
    assert (doctor.status, doctor.err) == (0, ""), doctor.out
    assert unibus("delete", "events", "a", "--yes").status == 0
    assert unibus("stats", "events", "a").error
    assert unibus("delete", "events", "--yes").status == 0
    assert 'no topic "events"' in unibus("stats", "events", "b").error


READER = """
    import asyncio, os, signal
    import unibus_sqs.browser
    from unibus import Bus
    from unibus._engine.state import lock

    # SQS goes on hiding the entries after the lock has lapsed, as it does after a long pass.
    lock._LIFE, unibus_sqs.browser.MIN_HIDE = 2, 8

    async def main():
        async with Bus() as bus:
            letters = bus.dead_letters("orders", "billing")
            await letters.list(where=lambda entry: os.kill(os.getpid(), signal.SIGKILL))

    asyncio.run(main())
"""


@pytest.mark.backends("rabbitmq", "sqs")
def test_no_list_is_short_after_a_reader_was_killed(url, unibus, write, group_on, monkeypatch):
    monkeypatch.setenv("UNIBUS_URL", url)
    group_on().bury([(Outgoing(n, id=str(n)), "no") for n in range(12)])
    write("reader.py", READER)
    assert subprocess.run([sys.executable, "reader.py"], check=False).returncode == -9

    def listed():
        result = unibus("dlq", "list", "orders", "--json")
        assert not result.status or "Another reader" in result.err
        return not result.status and result

    assert len(until_sync(listed, timeout=60).records) == 12
