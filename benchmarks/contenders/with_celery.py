"""A Celery worker in its cheapest pool, `solo`. aio-pika fills its queue."""

import asyncio
import contextlib
import json
import uuid
from collections.abc import AsyncIterator
from typing import Any

import celery
import kombu
from celery import bootsteps
from celery.contrib.testing.worker import start_worker

from benchmarks.contenders.base import Handler
from benchmarks.contenders.plain_rabbitmq import Plain
from benchmarks.work import IN_FLIGHT, Order


class _Waking(bootsteps.StartStopStep):
    """An idle worker would not see in time that it has been told to stop."""

    requires = ("celery.worker.components:Timer",)

    def start(self, worker: Any) -> None:
        worker.timer.call_repeatedly(0.1, lambda: None)


class Celery(Plain):
    async def open(self) -> None:
        await super().open()
        self._app = celery.Celery(self.name, broker=self.url)
        self._app.steps["worker"].add(_Waking)
        self._app.conf.update(
            task_queues=[kombu.Queue(self.name, no_declare=True)],
            task_acks_late=True,
            task_ignore_result=True,
            worker_prefetch_multiplier=IN_FLIGHT,
            worker_enable_remote_control=False,
        )

        @self._app.task(name="on_order", shared=False)
        def on_order(order: dict[str, Any]) -> None:
            self._handle(self.model.model_validate(order))

    async def publish(self, order: Order) -> None:
        task = self._app.amqp.as_task_v2(str(uuid.uuid4()), "on_order", [order.model_dump()])
        body = json.dumps(task.body).encode()
        await self.send(body, headers=task.headers, content_encoding="utf-8")

    @contextlib.asynccontextmanager
    async def consuming(self, handle: Handler, *, prompt: bool) -> AsyncIterator[None]:
        self._handle = handle
        with start_worker(self._app, pool="solo", perform_ping_check=False):
            yield
            await asyncio.sleep(0.1)  # Its last acknowledgements follow the handlers.
