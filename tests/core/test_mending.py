"""`redrive(transform=)`."""

import json

import pytest

from unibus import Bus, ConfigError, Dedup, InvalidMessage, Message, Reject, Topic
from unibus.testing import BusTest

notes = Topic("notes", str)


def application(**settings):
    bus, seen = Bus(**settings), []

    @bus.subscribe(notes, group="g", dedup=Dedup("memory://"))
    async def handle(message: Message[str]):
        if "bad" in message.payload:
            raise Reject("bad")
        seen.append(message)

    return bus, seen, bus.dead_letters(notes, "g")


@pytest.mark.parametrize(("before", "after"), [(500, 500), (500, 1), (1, 500)])
async def test_a_body_moves_into_or_out_of_the_blob_store(tmp_path, before, after):
    bus, seen, letters = application(blob_store=tmp_path.as_uri(), blob_threshold=100)

    def transform(entry):
        assert json.loads(entry.body) == "bad" * before
        return json.dumps("good" * after).encode()

    async with BusTest(bus) as test:
        await bus.publish(notes, "bad" * before)
        await test.idle()
        await letters.redrive(transform=transform)
        await test.idle()
    assert [message.payload for message in seen] == ["good" * after]


async def test_what_cannot_be_sent_stays():
    bus, seen, letters = application()
    async with BusTest(bus) as test:
        await bus.publish(notes, "bad", id="m")
        await test.idle()
        for transform, error in [
            (lambda entry: b"17", InvalidMessage),
            (lambda entry: '"text"', ConfigError),
            (lambda entry: 1 / 0, ZeroDivisionError),
        ]:
            with pytest.raises(error):
                await letters.redrive(transform=transform)
        await letters.redrive(transform=lambda entry: b'"still bad"')
        await test.idle()
        assert [(e.body, e.edited_from) for e in await test.dead()] == [(b'"still bad"', "m")]
        await letters.redrive(transform=lambda entry: b'"good"')
        await test.idle()
    assert [message.edited_from for message in seen] == ["m"]


async def test_a_mend_that_is_cut_short_and_repeated_is_handled_once(monkeypatch):
    bus, seen, letters = application()

    async def crash(*arguments):
        raise SystemError

    async with BusTest(bus) as test:
        await bus.publish(notes, "bad")
        await test.idle()
        with monkeypatch.context() as patch, pytest.raises(SystemError):
            patch.setattr("unibus._engine.side_queues._Guarded.remove", crash)
            await letters.redrive(transform=lambda entry: b'"good"')
        await test.idle()
        assert await letters.redrive(transform=lambda entry: b'"good"') == 1
        await test.idle()
    assert len(seen) == 1
