"""Avro bodies, with a pydantic model that still validates on both sides."""

import asyncio
import io
from typing import Any

import fastavro
from pydantic import BaseModel, Field

from unibus import Bus, Message, Topic


class AvroCodec:
    content_type = "application/avro"

    def __init__(self, schema: dict[str, Any]) -> None:
        self.schema = fastavro.parse_schema(schema)

    def encode(self, payload: BaseModel) -> bytes:
        body = io.BytesIO()
        fastavro.schemaless_writer(body, self.schema, payload.model_dump())
        return body.getvalue()

    def decode(self, body: bytes) -> Any:
        return fastavro.schemaless_reader(io.BytesIO(body), self.schema)


class Rating(BaseModel):
    video_id: str
    stars: int = Field(ge=1, le=5)


SCHEMA = {
    "type": "record",
    "name": "Rating",
    "fields": [{"name": "video_id", "type": "string"}, {"name": "stars", "type": "int"}],
}

rated = Topic("video.rated", Rating, codec=AvroCodec(SCHEMA))
bus = Bus()
counted = asyncio.Event()


@bus.subscribe(rated, group="statistics")
async def count(message: Message[Rating]) -> None:
    print(message.payload, message.body.hex())
    counted.set()


async def main() -> None:
    async with bus.running():
        await bus.publish(rated, Rating(video_id="cats", stars=5))
        await counted.wait()


if __name__ == "__main__":
    asyncio.run(main())
