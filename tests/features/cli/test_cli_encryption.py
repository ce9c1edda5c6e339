"""An encrypted topic from end to end: a marker is searched for wherever data is left."""

import asyncio
import contextlib
import gc
import json
import logging
import os
import time
import uuid
from pathlib import Path

import pytest
import sqlalchemy as sa
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from localbrokers.broker import Broker
from support.waiting import until
from unibus import Batch, Breaker, Bus, Message, Middleware, Retry, Topic
from unibus._admin.find import tailing
from unibus.outbox import Outbox

people = Topic("people", str, encrypted=True, partitions=1)


class Quoting(Middleware):
    def dead_letter(self, entry):
        raise ValueError(entry.body)


def on_disk(url, folder, since, *texts):
    """Which of the texts are in the test's files, or in those that its broker has written."""
    brokers = [each for each in gc.get_objects() if issubclass(type(each), Broker)]
    folders = [each.dir for each in brokers if each.name in url.replace("amqp", "rabbitmq")]
    found = set()
    # Other tests delete topics meanwhile, and `rglob` raises when a folder goes.
    walked = (level for each in [folder, *folders] for level in os.walk(each))
    for path in (Path(parent, name) for parent, _, names in walked for name in names):
        with contextlib.suppress(OSError):
            if path.stat().st_mtime >= since and "index" not in path.suffix:
                data = path.read_bytes()
                found.update(text for text in texts if text.encode() in data)
    return found


async def test_a_marker_in_a_payload_and_an_error_is_left_nowhere(
    backend, url, unibus, folder, monkeypatch, caplog
):
    marker, readable, spans = uuid.uuid4().hex, uuid.uuid4().hex, InMemorySpanExporter()
    (provider := TracerProvider(shutdown_on_exit=False)).add_span_processor(
        SimpleSpanProcessor(spans)
    )
    began = time.time() - 2
    caplog.set_level(logging.DEBUG, "unibus")
    monkeypatch.setenv("UNIBUS_URL", url)
    monkeypatch.setenv("UNIBUS_BLOB_STORE", folder.as_uri())
    monkeypatch.setenv("UNIBUS_ENCRYPTION_KEYS", unibus("keygen").out)
    bus = Bus(
        tracer_provider=provider, log_payloads=True, blob_threshold=200, middleware=[Quoting()]
    )
    breaker = Breaker(failures=1, probe=0.05, patience=0.05)

    @bus.subscribe(people, group="g", retry=Retry(attempts=2, delay=0.01), breaker=breaker)
    async def fail(batch: Batch[str]):
        raise ValueError(batch.payloads) from KeyError(batch.payloads)

    async def run(*arguments):
        return await asyncio.to_thread(unibus, *arguments)

    outbox = Outbox(bus, engine := sa.create_engine(f"sqlite:///{folder}/app.db"))
    await outbox.create_tables()
    with engine.begin() as connection:
        outbox.add(connection, people, marker, key=readable)
        outbox.add(connection, people, marker * 10)
    assert not on_disk("", folder, began, marker)
    async with bus:
        try:
            async with bus.running(), outbox.relaying():
                await until(lambda: len(died(caplog)) == 2)
                said = [await bus.health(), await bus.groups(), [vars(r) for r in caplog.records]]
            said += [caplog.text, [span.to_json() for span in spans.get_finished_spans()]]
            said += [(await run("dlq", "export", "people", "g")).records]
            assert marker not in repr(said)
            found = await asyncio.to_thread(on_disk, url, folder, began, marker, readable)
            assert marker not in found
            assert readable in found or backend not in ("sqlite", "nats"), "The search is blind."
            entries = (await run("dlq", "export", "people", "g", "--decrypt")).records
            assert len(entries) == 2
            assert all(
                marker in e[part] for e in entries for part in ("body", "error", "traceback")
            )
        finally:
            engine.dispose()
            await bus.delete_topic(people)


def died(caplog):
    return [record for record in caplog.records if "is dead-lettered on" in record.getMessage()]


@pytest.mark.parametrize("decrypt", [[], ["--decrypt"]])
async def test_the_command_line_publishes_shows_and_mends(unibus, folder, monkeypatch, decrypt):
    monkeypatch.setenv("UNIBUS_ENCRYPTION_KEYS", unibus("keygen").out)
    bus, seen, tailed = Bus(), [], {True: [], False: []}

    @bus.subscribe(people, group="g", retry=Retry(attempts=1))
    async def fail_once(message: Message[str]):
        seen.append(message.payload)
        assert len(seen) > 1

    async def run(*arguments):
        return await asyncio.to_thread(unibus, *arguments)

    def tail(keys):
        async def show(message):
            tailed[keys].append(message.body)

        return tailing(Bus(encryption_keys=None if keys else []), "people", show)

    async def is_dead():
        return (await bus.stats(people, "g")).dead

    async with bus.running():
        async with tail(True), tail(False):
            await run("publish", "people", '"wrong"')
            await until(lambda: all(tailed.values()))
        assert [b"wrong" in tailed[keys][0] for keys in (True, False)] == [True, False]
        await until(is_dead)
        assert ".encrypted-" not in (await run("ls")).out
        (record,) = (await run("dlq", "export", "people", "g", *decrypt)).records
        (folder / "edits").write_text(json.dumps(record).replace("wrong", "right"))
        await run("dlq", "redrive", "people", "g", "--file", "edits")
        await until(lambda: len(seen) == 2)
    assert seen == ["wrong", "right" if decrypt else "wrong"]
