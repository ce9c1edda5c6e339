"""aio-pika, as its tutorial uses it."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import aio_pika

from benchmarks.contenders.base import Contender, Handler, pause
from benchmarks.work import IN_FLIGHT, Order, headers


class Plain(Contender):
    async def open(self) -> None:
        self._connection = await aio_pika.connect(self.url)
        self._channel = channel = await self._connection.channel(publisher_confirms=True)
        self._exchange = await channel.declare_exchange(self.name, "topic", durable=True)
        self._queue = await channel.declare_queue(
            self.name, durable=True, arguments={"x-queue-type": "quorum"}
        )
        await self._queue.bind(self._exchange, "#")

    async def close(self) -> None:
        await self._queue.delete(if_unused=False, if_empty=False)
        await self._exchange.delete()
        await self._connection.close()

    async def publish(self, order: Order) -> None:
        attributes = headers()
        body = order.model_dump_json().encode()
        await self.send(body, headers=attributes, message_id=attributes["ce-id"])

    async def send(self, body: bytes, **properties: Any) -> None:
        message = aio_pika.Message(
            body,
            content_type="application/json",
            delivery_mode=aio_pika.DeliveryMode.PERSISTENT,
            **properties,
        )
        await self._exchange.publish(message, routing_key="")

    @contextlib.asynccontextmanager
    async def consuming(self, handle: Handler, *, prompt: bool) -> AsyncIterator[None]:
        async def on_message(message: aio_pika.abc.AbstractIncomingMessage) -> None:
            order = Order.model_validate_json(message.body)
            await pause()
            handle(order)
            await message.ack()

        async with self._connection.channel() as channel:
            await channel.set_qos(prefetch_count=IN_FLIGHT)
            await (await channel.get_queue(self.name)).consume(on_message)
            yield

    async def backlog(self) -> int:
        queue = await self._channel.declare_queue(self.name, passive=True)
        return queue.declaration_result.message_count
