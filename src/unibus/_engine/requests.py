"""The asking side of request and reply.

A topic's replies go to one short-lived topic beside it, which each asking process reads through a
temporary group. A request's token names that group, so that the broker can spare the others.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any

from unibus._api.handlers import Handler
from unibus._api.message import Message
from unibus._api.subscription import Subscription
from unibus._api.topic import Topic, reply_topic
from unibus._codec import BINARY, decoder_for, explain, wire
from unibus._engine.consume.crashes import Isolation
from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.consume.subscriber import Subscriber
from unibus._engine.runtime import Consumer, Runtime, group_spec
from unibus._util.text import printable
from unibus.driver import cancel_and_wait, gather_or_cancel, spawn
from unibus.errors import NotOpen, RequestTimeout, ResponderError


class _Labels:
    """Gives a reply's wire headers as its payload, since only the caller knows its model."""

    content_type = BINARY

    def encode(self, payload: bytes) -> bytes:
        return payload

    def decode(self, body: bytes, headers: dict[str, str]) -> dict[str, str]:
        return headers


class Requests:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._pending: dict[str, asyncio.Future[Message[Any] | None]] = {}
        self._listeners: dict[str, asyncio.Task[Subscriber]] = {}
        self._decoder = lru_cache(256)(lambda m, name: decoder_for(m, None, reply_topic(name).name))
        self._group = f"asker-{wire.new_id()}"

    async def ask(
        self, topic: str, send: Callable[[str], Awaitable[object]], model: Any, timeout: float
    ) -> Any:
        """Publish through `send(token)`, and return the validated reply."""
        need = f'A request on "{topic}" needs a temporary group'
        self._runtime.connection.require(need, lambda has: has.temporary_groups)
        decode, token = self._decoder(model, topic), f"{self._group}.{wire.new_id()}"
        self._pending[token] = future = asyncio.get_running_loop().create_future()
        try:
            async with asyncio.timeout(timeout) as deadline:
                # Shielded, so that a short timeout cannot keep the listener from ever starting.
                await asyncio.shield(self._listener(topic))
                await send(token)
                reply = await future
        except TimeoutError:
            if not deadline.expired():
                raise
            raise RequestTimeout(
                f'No reply on "{topic}" within {timeout:g} s. The request may have been handled.'
            ) from None
        finally:
            del self._pending[token]
        if reply is None:
            raise NotOpen("The bus closed before the reply came.")
        if (failure := reply.headers.get(wire.REPLY_ERROR)) is not None:
            whole = self._runtime.keys.readable_error(reply.topic, reply.payload)
            failure = whole[0] if whole else failure
            raise ResponderError(f'The responder on "{topic}" failed: {printable(failure)}')
        try:
            return decode(reply.body, reply.payload)
        except Exception as error:
            raise ResponderError(f'The reply on "{topic}" is invalid: {explain(error)}') from None

    async def forget(self, topics: list[str]) -> None:
        """Stop listening for the replies of some topics."""
        tasks = [self._listeners.pop(name) for name in topics if name in self._listeners]
        await cancel_and_wait(tasks)
        await gather_or_cancel(task.result().stop(0) for task in tasks if _started(task))

    async def close(self) -> None:
        for future in self._pending.values():
            if not future.done():
                future.set_result(None)
        await self.forget(list(self._listeners))

    def _listener(self, topic: str) -> asyncio.Task[Subscriber]:
        task = self._listeners.get(topic)
        if task is None or (task.done() and not _started(task)):
            task = self._listeners[topic] = spawn(self._listen(topic))
        return task

    async def _listen(self, topic: str) -> Subscriber:
        replies = reply_topic(topic)
        subscription = Subscription(
            topic=replies,
            group=None,
            handler=Handler(self._on_reply, is_async=True, wants=Message, model=None),
            prefetch=256,
            accepts=lambda headers: headers.get(wire.ID) in self._pending,
        )
        runtime = self._runtime
        group = group_spec(await runtime.topology.topic(replies), subscription, runtime.settings)
        group = replace(group, name=self._group, addressed=True)
        consumer = Consumer(runtime, subscription, Topic(replies.name, codec=_Labels()), group)
        subscriber = Subscriber(Dispatcher(consumer, Isolation(), None))
        try:
            await subscriber.start()
        except BaseException:
            await subscriber.stop(0)
            raise
        return subscriber

    async def _on_reply(self, reply: Message[Any]) -> None:
        if (future := self._pending.get(reply.id)) is not None and not future.done():
            future.set_result(reply)


def _started(task: asyncio.Task[Subscriber]) -> bool:
    return task.done() and not task.cancelled() and task.exception() is None
