"""Promise 10, for what a handler makes of a body: its class, type, labels and encryption."""

import gzip
import importlib.util
from typing import Any

from pydantic import BaseModel, Field, SecretStr

from unibus import InvalidMessage, Message, Outgoing, Reject, Retry, Topic, event
from unibus._codec import JsonBytes
from unibus._codec.cipher import new_key
from unibus.testing.contract.checks import check, equal, raises
from unibus.testing.contract.harness import GROUP, Harness, failing_if


class Opened(BaseModel):
    dry_run: bool = Field(default=False, serialization_alias="dryRun")


class Closed(BaseModel):
    dry_run: bool = Field(default=False, serialization_alias="dryRun")


@event("unibus.contract.locked é")
class Locked(Closed):
    code: int = 0


class Door(BaseModel):
    state: Opened | Closed
    pin: SecretStr | None = None


async def a_payload_arrives_equal_or_is_refused(h: Harness) -> None:
    topic, sound = h.topic(model=Door), Door(state=Opened(dry_run=True))
    for door in (
        Door(state=Closed()),
        Door(state=Locked()),
        Door(state=Opened(), pin=SecretStr("hunter2")),
    ):
        with raises(InvalidMessage, f"Publishing {door!r}") as caught:
            await h.client.publish(topic, door)
        check("hunter2" not in str(caught.error), "The error shows the secret.")
    runs = await _journey(h, topic, [Outgoing(sound)])
    equal([run.payload for run in runs], [sound] * 3, "The payload of each run")


async def a_message_that_fits_two_types_is_a_dead_letter_that_lists_them(h: Harness) -> None:
    topic, bus, seen = h.topic(model=Opened | Locked), h.bus(), list[object]()

    async def locked(payload: Locked) -> None:
        seen.append(payload)

    async def either(payload: Opened | Locked) -> None:
        seen.append(payload)

    bus.group(topic, "by-type").on(locked)
    bus.subscribe(topic, group=GROUP)(either)
    await h.start(bus)
    await bus.publish(topic, JsonBytes(b"{}"))
    for group in ("by-type", GROUP):
        (entry,) = await h.dead(topic, 1, group)
        listed = "Opened or unibus.contract.locked" in entry.error
        check(listed, f"The error does not list both types: {entry.error}")
    equal(seen, [], "Payloads handled on a guess")
    await bus.publish(topic, Opened())
    await h.until(lambda: seen, "a message that names its class to be handled")
    equal(seen, [Opened()], "The payloads")


async def a_payload_keeps_its_class_and_type_through_retry_and_redrive(h: Harness) -> None:
    payloads = [Opened(dry_run=True), Closed(dry_run=True), Locked(code=7)]
    topic = h.topic(model=Opened | Closed)
    runs = await _journey(h, topic, [Outgoing(each, id=repr(each)) for each in payloads])
    for payload in payloads:
        name = "unibus.contract.locked é" if isinstance(payload, Locked) else topic.name
        got = [(run.payload, run.type) for run in runs if run.id == repr(payload)]
        equal(got, [(payload, name)] * 3, f"The payload and type of each run of {payload!r}")


async def gzip_and_a_charset_are_read_and_kept_through_retry_and_redrive(h: Harness) -> None:
    items: list[Outgoing[bytes]] = [
        Outgoing(JsonBytes(gzip.compress('"é"'.encode())), headers={"content-encoding": "gzip"}),
        Outgoing(b"\xe9", headers={"content-type": "text/plain; charset=iso-8859-1"}),
    ]
    runs = await _journey(h, h.topic(model=str), items)
    for item in items:
        got = [(run.payload, dict(run.headers)) for run in runs if run.body == item.payload]
        equal(got, [("é", item.headers)] * 3, f"Each run of the body labelled {item.headers}")


async def _journey(h: Harness, topic: Topic[Any], items: list[Outgoing[Any]]) -> list[Message[Any]]:
    """Fail each message twice and redrive it. Returns every run."""
    bus, runs = h.bus(), list[Message[Any]]()

    @bus.subscribe(topic, group=GROUP, retry=Retry(2, delay=0.05))
    async def fail_twice(message: Message) -> None:  # type: ignore[type-arg]
        runs.append(message)
        if len(runs) <= 2 * len(items):
            raise ValueError("boom")

    await h.start(bus)
    await bus.publish_many(topic, items)
    await h.dead(topic, len(items))
    await bus.dead_letters(topic, GROUP).redrive()
    await h.until(lambda: len(runs) >= 3 * len(items), "every redriven message to be handled")
    return runs


async def an_encrypted_topic_takes_and_shows_no_clear_text(h: Harness) -> None:
    quote = failing_if(lambda message: message.body == b"private", "private", Reject)
    topic, bus = h.topic(encrypted=True), h.bus(encryption_keys=[new_key()])
    await h.work(topic, quote, bus=bus)
    await bus.publish(topic, b"private", key="k")
    (stored,) = await h.dead(topic, 1)
    check("private" not in repr((stored, stored.body, stored.traceback)), "It is in clear text.")
    (entry,) = await bus.dead_letters(topic, GROUP).list()
    equal((entry.body, entry.error), (b"private", "Reject: private"), "The dead letter")
    with raises(InvalidMessage, "Publishing clear text from a bus without keys"):
        await h.client.publish(topic.name, b"private")


if not importlib.util.find_spec("cryptography"):
    del an_encrypted_topic_takes_and_shows_no_clear_text
