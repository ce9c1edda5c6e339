"""`Bus.listen`: a subscription whose handler hands each message to a loop of the user's."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, Self

from unibus._api.handlers import Handler
from unibus._api.message import Message
from unibus._api.subscription import Subscription
from unibus._api.topic import Topic
from unibus._engine.consume.worker import Worker
from unibus._engine.registry import check_subscription
from unibus._engine.runtime import Runtime


class Listener:
    """Its handler runs one message at a time, and returns when the user is done with it."""

    def __init__(self) -> None:
        self._offers: asyncio.Queue[tuple[Message[Any], asyncio.Future[None]]] = asyncio.Queue()
        self._in_hand: asyncio.Future[None] | None = None
        self._closed = False

    @contextlib.asynccontextmanager
    async def listening(
        self, runtime: Runtime, worker: Worker, topic: Topic[Any] | str, **options: Any
    ) -> AsyncIterator[None]:
        subscription = Subscription.checked(
            Handler(self._offer, is_async=True, wants=Message, model=None),
            topic=topic,
            concurrency=1,
            # A slow reader should not keep a group's messages from its other workers.
            prefetch=16 if options["group"] is None else 0,
            **options,
        )
        check_subscription(runtime.connection, subscription)
        topics = {} if isinstance(topic, str) else {topic.name: topic}
        (subscriber,) = await worker.start([subscription], topics)
        grace = 0.0
        try:
            yield
            subscriber.dispatcher.stop_starting()
            grace = runtime.settings.grace if self._finish() else 0.0
        finally:
            self._closed = True
            await worker.stop([subscriber], grace)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message[Any]:
        self._finish()
        while not self._closed:
            message, done = await self._offers.get()
            if not done.cancelled():
                self._in_hand = done
                return message
        raise StopAsyncIteration

    def _finish(self) -> bool:
        """Let the message in hand be acknowledged, and say whether there was one."""
        done, self._in_hand = self._in_hand, None
        if done is None or done.cancelled():
            return False
        done.set_result(None)
        return True

    async def _offer(self, message: Message[Any]) -> None:
        done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._offers.put_nowait((message, done))
        await done
