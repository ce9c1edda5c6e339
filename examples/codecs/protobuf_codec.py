"""Protobuf bodies. Any generated message class will do; this uses one that ships with protobuf."""

import asyncio

from google.protobuf.duration_pb2 import Duration
from google.protobuf.message import Message as Protobuf

from unibus import Bus, Message, Topic


class ProtobufCodec:
    content_type = "application/x-protobuf"

    def __init__(self, kind: type[Protobuf]) -> None:
        self.kind = kind

    def encode(self, payload: Protobuf) -> bytes:
        return payload.SerializeToString()

    def decode(self, body: bytes) -> Protobuf:
        return self.kind.FromString(body)


watched = Topic("video.watched", Duration, codec=ProtobufCodec(Duration))
bus = Bus()
counted = asyncio.Event()


@bus.subscribe(watched, group="statistics")
async def count(message: Message[Duration]) -> None:
    print(message.payload.seconds, message.body.hex())
    counted.set()


async def main() -> None:
    async with bus.running():
        await bus.publish(watched, Duration(seconds=150))
        await counted.wait()


if __name__ == "__main__":
    asyncio.run(main())
