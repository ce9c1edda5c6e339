"""Repid on RabbitMQ. Its publishes are not confirmed. aio-pika declares and counts for it."""

from contextlib import AbstractAsyncContextManager
from typing import Annotated

import repid

from benchmarks.contenders.base import Handler, in_background, pause
from benchmarks.contenders.plain_rabbitmq import Plain
from benchmarks.work import IN_FLIGHT, Order, headers


class Repid(Plain):
    async def open(self) -> None:
        await super().open()
        self._app, self._server = repid.Repid(), repid.AmqpServer(self.url)
        self._app.servers.register_server("default", self._server, is_default=True)
        router = repid.Router()

        @router.actor(channel=self.name)
        async def on_order(order: Annotated[Order, repid.FullPayload()]) -> None:
            await pause()
            self._handle(order)

        self._app.include_router(router)
        await self._server.connect()

    async def close(self) -> None:
        await self._server.disconnect()
        await super().close()

    async def publish(self, order: Order) -> None:
        await self._app.send_message(
            channel=self.name,
            payload=order.model_dump_json().encode(),
            headers=headers() | {"topic": "on_order"},
            content_type="application/json",
        )

    def consuming(self, handle: Handler, *, prompt: bool) -> AbstractAsyncContextManager[object]:
        self._handle = handle
        return in_background(self._app.run_worker(tasks_limit=IN_FLIGHT, register_signals=()))
