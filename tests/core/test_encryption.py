"""Encrypted topics."""

import asyncio
import dataclasses
import logging
from datetime import date
from typing import Any

import pytest
from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from support.waiting import until
from unibus import (
    Bus,
    ConfigError,
    InvalidMessage,
    PublishRefused,
    Reject,
    ResponderError,
    Topic,
)
from unibus._codec import wire
from unibus._codec.cipher import keyring, new_key
from unibus._engine.publish import encryption
from unibus._engine.publish.envelopes import copy_envelope
from unibus.bus import engine_of
from unibus.errors import AccessDenied, Disconnected
from unibus.testing import BusTest

OLD, NEW = new_key(), new_key()
names = Topic("names", str, encrypted=True)


def worker(url, topic, *keys, **settings):
    bus, seen = Bus(url, encryption_keys=keys, **settings), []

    @bus.subscribe(topic, group="g", concurrency=1)
    async def keep(name: str):
        if name == "wrong":
            raise Reject(name)
        seen.append(name)

    return bus, seen


async def dead(bus, count):
    await until(lambda: counted(bus, count))
    return await bus.dead_letters("names", "g").list()


async def counted(bus, count):
    return (await bus.stats("names", "g")).dead == count


@dataclasses.dataclass
class Card:
    number: SecretStr


class Person(BaseModel, frozen=True):
    password: SecretStr | None
    token: SecretBytes
    born: Secret[date]
    cards: dict[str, list[Card]]


async def test_secrets_arrive_whole_and_a_test_needs_no_keys():
    bus, people, seen = Bus("memory://"), Topic("people", Person, encrypted=True), []
    person = Person(
        password='"é\\1', token=b"t", born=date(2000, 1, 2), cards={"a": [Card(SecretStr(""))]}
    )

    @bus.subscribe(people, group="g")
    async def keep(person: Person):
        seen.append(person)

    async with BusTest(bus) as test:
        await bus.publish(people, person)
        await asyncio.to_thread(bus.sync.publish, people, person)
        await bus.publish(Topic("any", Any, encrypted=True), {"a": SecretStr("b")})
        await test.idle()
        assert seen == [message.payload for message in test.published(people)] == [person] * 2
        assert test.published("any")[0].payload == {"a": "b"}
        with pytest.raises(InvalidMessage, match="encrypt the topic"):
            await bus.publish(Topic("clear", Person), person)
    assert str(person.password) == "**********"


async def test_keys_are_rotated_and_a_message_waits_for_its_key(memory_url):
    behind, seen = worker(memory_url, names, OLD)
    async with behind.running():
        for keys, name in (([NEW, OLD], "new"), ([OLD, NEW], "old")):
            async with Bus(memory_url, encryption_keys=keys) as publisher:
                await publisher.publish("names", name)

        async def warned():
            return "encryption_keys lacks" in str((await behind.health()).warnings)

        await until(warned)
        await until(lambda: seen == ["old"])
    current, seen = worker(memory_url, names, NEW, OLD)
    async with current.running():
        await until(lambda: seen == ["new"])
        assert await counted(current, 0)


async def test_an_existing_topic_is_encrypted_while_it_runs(memory_url, monkeypatch):
    monkeypatch.setattr(encryption, "LOOK_AGAIN", 0.0)
    clear = Topic("names", str)
    before, _ = worker(memory_url, clear, NEW)
    migrating, seen = worker(memory_url, Topic("names", str, encrypted="migrating"), NEW)
    after, later = worker(memory_url, names, NEW)
    async with before, Bus(memory_url) as keyless:
        await keyless.publish_many(clear, ["early", "wrong"])
        async with migrating.running():
            with pytest.raises(InvalidMessage, match="Set encryption_keys"):
                await keyless.publish(clear, "refused")
            await before.publish(clear, "between")
            await until(lambda: seen == ["early", "between"])
            await dead(before, 1)
        await before.publish(clear, "late")
        with pytest.raises(InvalidMessage, match="Set encryption_keys"):
            await keyless.dead_letters(clear, "g").redrive(transform=lambda entry: b'"leak"')
        await before.dead_letters(clear, "g").redrive()
        async with after.running():
            (entry,) = await dead(after, 1)
            assert (entry.error, later) == ("Reject: wrong", ["late"])
            assert b"wrong" not in (await dead(keyless, 1))[0].body
        await before.delete_topic(clear)
        await keyless.publish(clear, "a new topic")


@pytest.mark.parametrize("how", ["flipped", "cut", "other id", "other topic", "clear"])
async def test_a_forged_message_is_a_dead_letter(memory_url, how):
    bus, seen = worker(memory_url, names, NEW)
    envelope = copy_envelope(b'"name"', {wire.ID: "1"})
    if how != "clear":
        keyring(NEW).encrypt("other" if how == "other topic" else "names", envelope)
    body = envelope.body
    envelope.body = {"flipped": body[:-1] + bytes([body[-1] ^ 1]), "cut": body[:9]}.get(how, body)
    envelope.headers[wire.ID] = "2" if how == "other id" else "1"
    async with bus.running():
        await engine_of(bus).runtime().publisher.publish(names, [envelope], as_is=True)
        (entry,) = await dead(bus, 1)
    assert entry.error.startswith("NotEncrypted" if how == "clear" else "Forged")
    assert not seen


@pytest.mark.parametrize("threshold", [None, 0])
async def test_a_dead_letter_is_mended_with_the_keys(memory_url, tmp_path, threshold):
    blobs = {"blob_store": tmp_path.as_uri(), "blob_threshold": threshold}
    bus, seen = worker(memory_url, names, NEW, **blobs)
    async with bus.running(), Bus(memory_url, **blobs) as keyless:
        await bus.publish(names, "wrong")
        assert [entry.body for entry in await dead(bus, 1)] == [b'"wrong"']
        with pytest.raises(InvalidMessage, match="Set encryption_keys"):
            await keyless.dead_letters("names", "g").redrive(transform=lambda entry: b'"x"')
        await bus.dead_letters(names, "g").redrive(transform=lambda e: e.body.upper())
        await until(lambda: seen == ["WRONG"])


async def test_a_reply_and_its_error_are_encrypted(caplog):
    bus, name = Bus("memory://"), "Ann" * 3
    caplog.set_level(logging.DEBUG)

    @bus.respond(names, group="g")
    async def answer(name: str) -> SecretStr:
        if name.islower():
            raise ValueError(name)
        return SecretStr(name)

    async with BusTest(bus) as test:
        assert await bus.request(names, name) == name
        with pytest.raises(ResponderError, match=f"ValueError: {name.lower()}"):
            await bus.request(names, name.lower())
        assert len(sent := test._traffic.published) == 4
    assert name.lower() not in f"{sent} {caplog.text}".lower()


@pytest.mark.parametrize("error", [AccessDenied, Disconnected])
async def test_not_knowing_is_no_permission_to_publish_clear_text(memory_url, monkeypatch, error):
    async def describe(name):
        raise error("No.")

    keys = [NEW] if error is AccessDenied else []
    async with Bus(memory_url, publish_timeout=0.2, encryption_keys=keys) as bus:
        monkeypatch.setattr(engine_of(bus).runtime().connection.transport, "describe", describe)
        with pytest.raises(PublishRefused):
            await bus.publish(Topic("names", str), "name")
        if error is AccessDenied:
            assert await bus.publish(Topic("names", str, encrypted=False), "name")


@pytest.mark.parametrize("stated", [None, False])
async def test_an_account_that_may_only_send_does_so_unless_it_has_seen_encryption(
    memory_url, monkeypatch, caplog, stated
):
    async def describe(name):
        raise AccessDenied("No.")

    monkeypatch.setattr(encryption, "LOOK_AGAIN", -1)
    async with Bus(memory_url, encryption_keys=[NEW]) as owner, Bus(memory_url) as bus:
        await owner.publish(Topic("secret", str, encrypted=True), "name")
        for _ in ("may look", "may not"):
            with pytest.raises(InvalidMessage, match="it is encrypted"):
                await bus.publish(Topic("secret", str, encrypted=stated), "name")
            monkeypatch.setattr(engine_of(bus).runtime().connection.transport, "describe", describe)
        assert await bus.publish(Topic("plain", str, encrypted=stated), "name")
    assert ('Cannot tell whether "plain" is encrypted' in caplog.text) == (stated is None)


async def test_keys_are_checked_and_never_quoted(memory_url, monkeypatch):
    with pytest.raises(ConfigError, match=r"Key 2 must be 32 bytes") as caught:
        Bus(memory_url, encryption_keys=[NEW, OLD[:30]])
    assert OLD[:20] not in str(caught.value)
    for text in (f"{NEW}, {OLD}", f'["{NEW}","{OLD}"]'):
        monkeypatch.setenv("UNIBUS_ENCRYPTION_KEYS", text)
        settings = engine_of(Bus(memory_url)).settings
        assert settings.encryption_keys == f"{NEW},{OLD}"
        assert NEW not in repr(settings)
    with pytest.raises(ConfigError, match="need encryption_keys"):
        async with worker(memory_url, names)[0].running():
            pass
