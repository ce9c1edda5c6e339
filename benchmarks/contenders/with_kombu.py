"""kombu, as a consumer. It confirms one publish at a time, so aio-pika fills its queue."""

import contextlib
import threading

import kombu

from benchmarks.contenders.base import Handler, in_thread
from benchmarks.contenders.plain_rabbitmq import Plain
from benchmarks.work import IN_FLIGHT, Order


class Kombu(Plain):
    def consuming(self, handle: Handler, *, prompt: bool) -> contextlib.AbstractAsyncContextManager:
        def on_message(message: kombu.Message) -> None:
            handle(Order.model_validate_json(message.body))
            message.ack()

        def consume(stop: threading.Event) -> None:
            queue = kombu.Queue(self.name, no_declare=True)
            with (
                kombu.Connection(self.url) as connection,
                connection.Consumer(queue, on_message=on_message, prefetch_count=IN_FLIGHT),
            ):
                while not stop.is_set():
                    with contextlib.suppress(TimeoutError):
                        connection.drain_events(timeout=0.1)

        return in_thread(consume)
