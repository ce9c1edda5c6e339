import pytest
from pydantic import BaseModel, Field, SecretStr

from support.waiting import until
from unibus import CodecUnavailable, ConfigError, InvalidMessage, PublishRefused, Topic, event

pytestmark = pytest.mark.parametrize("driver", ["pysqlite"])


class Opened(BaseModel):
    dry_run: bool = Field(False, serialization_alias="dryRun")


class Closed(BaseModel):
    dry_run: bool = Field(False, serialization_alias="dryRun")


@event("outbox.locked")
class Locked(Closed):
    code: int


class Versioned:
    content_type = "text/plain"

    def encode(self, payload, headers):
        if payload == "down":
            raise CodecUnavailable("The registry is down.")
        headers["version"] = "2"
        return payload.encode()

    def decode(self, body, headers):
        return body.decode() + headers["version"]


async def test_a_row_keeps_its_class_its_type_and_its_codecs_headers(db, bus, outbox, watch):
    doors, texts = Topic("doors", Opened | Closed), Topic("texts", str, codec=Versioned())
    seen, read = watch(doors), watch(texts)
    payloads = [Closed(dry_run=True), Locked(code=1)]
    await db.in_session(lambda s: [outbox.add(s, doors, each) for each in payloads])
    await db.in_session(lambda s: outbox.add(s, texts, "v", type="note"))
    async with bus.running(), outbox.relaying():
        await until(lambda: len(seen) == 2 and read)
    assert {m.type: m.payload for m in seen} == {"doors": payloads[0], "outbox.locked": payloads[1]}
    assert [(m.type, m.payload) for m in read] == [("note", "v2")]


async def test_a_codec_that_cannot_answer_at_once_is_refused(db, outbox):
    class Async(Versioned):
        async def encode(self, payload):
            return b""

    with pytest.raises(ConfigError, match=r"is async, and outbox.add cannot wait"):
        await db.in_session(lambda s: outbox.add(s, Topic("t", str, codec=Async()), "a"))
    with pytest.raises(PublishRefused, match="registry is down"):
        await db.in_session(lambda s: outbox.add(s, Topic("t", str, codec=Versioned()), "down"))
    assert not db.count()


async def test_a_payload_that_would_change_is_refused_before_it_is_a_row(db, outbox):
    with pytest.raises(InvalidMessage, match="is a secret"):
        await db.in_session(lambda s: outbox.add(s, "t", {"pin": SecretStr("1234")}))
    assert not db.count()
