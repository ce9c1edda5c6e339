import re

import pytest
from mypy import api

PROGRAM = """
from pydantic import BaseModel
from typing import Annotated
from unibus import Batch, Bus, Depends, Message, Outgoing, Retry, Topic
from unibus.outbox import Inbox

class Video(BaseModel):
    size: int

videos = Topic("videos", Video)
bus = Bus(grace="10s")

class Audio(BaseModel):
    seconds: int

class Registry:
    content_type = "application/avro"
    async def encode(self, payload: Video, headers: dict[str, str]) -> bytes: return b""
    async def decode(self, body: bytes, headers: dict[str, str]) -> object: return None

media = Topic("media", Video | Audio, retention="14d")
registered = Topic("registered", Video, codec=Registry())
mistaken = Topic("mistaken", Video, codec=object())  # wrong
retry = Retry(delay="5m", max_delay="1h")

class Sound(BaseModel):
    length: int

@bus.subscribe(videos, group="a")
async def plain(video: Video, given: Annotated[int, Depends(int)]) -> None: ...
@bus.subscribe(videos, group="b")
def wrapped(message: Message[Video]) -> None: ...
@bus.subscribe(videos, group="c")
async def many(batch: Batch[Video]) -> None: ...
@bus.subscribe(videos, group="d")
async def raw(message: Message[bytes]) -> None: ...
@bus.subscribe("videos", group="e")
@bus.subscribe(Topic("untyped"), group="e")
async def by_name(message: Message[Sound]) -> None: ...
@bus.subscribe(videos, group="f")  # wrong
async def other_model(sound: Sound) -> None: ...
@bus.respond(videos)  # wrong
async def other_message(message: Message[Sound]) -> None: ...

def register(inbox: Inbox) -> None:
    @bus.subscribe(videos, group="g")
    @inbox.handler
    def once(video: Video, session: object) -> None: ...
    @bus.subscribe(videos, group="h")  # wrong
    @inbox.handler
    def once_wrong(sound: Sound, session: object) -> None: ...

async def main() -> None:
    async with bus.listen(videos) as messages:
        async for message in messages:
            message.payload.length  # wrong
    await bus.publish(videos, Video(size=1), key="k")
    await bus.publish(videos, b"raw")
    await bus.publish("anything", 1)
    await bus.publish(Topic("untyped"), 1)
    await bus.publish_many(videos, [Video(size=1)])
    await bus.publish_many(videos, [Outgoing(Video(size=2), id="a")])
    await bus.publish(videos, "a string")  # wrong
    await bus.publish(videos, Video(size=1), kee="k")  # wrong
    await bus.publish_many(videos, [1])  # wrong
    bus.sync.publish(videos, 1)  # wrong
    await bus.publish(media, Audio(seconds=1), delay="1m", type="audio")
    await bus.publish(media, "a string")  # wrong
    await bus.publish(Topic("none", None), 1)
"""


@pytest.mark.slow
def test_a_type_checker_catches_a_wrong_payload(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    report, _, _ = api.run([str(tmp_path / "program.py")])
    flagged = {int(line) for line in re.findall(r"program\.py:(\d+): error", report)}
    lines = enumerate(PROGRAM.splitlines(), 1)
    assert flagged == {number for number, line in lines if line.endswith("# wrong")}, report
