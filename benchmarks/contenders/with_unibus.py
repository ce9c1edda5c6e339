"""unibus with its defaults: validation, retries and dead letters are on."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar

from benchmarks.contenders.base import Contender, Handler, pause
from benchmarks.work import IN_FLIGHT, PARTITIONS, Order
from unibus import Bus, Topic


class Unibus(Contender):
    limits: ClassVar = {"concurrency": IN_FLIGHT // 2, "prefetch": IN_FLIGHT // 2}

    def __init__(
        self,
        url: str,
        tracer_provider: Any = None,
        model: type[Order] = Order,
        *,
        ordered: bool = False,
        groups: int = 1,
        settings: dict[str, Any] | None = None,
        encrypted: bool | None = None,
        **options: Any,
    ) -> None:
        """`settings` are the bus's, and `options` the subscription's."""
        super().__init__(url, tracer_provider, model)
        # The SQS emulator can take longer than the default over a full window.
        defaults = {"namespace": self.name, "source": "unibus", "publish_timeout": 60}
        self.bus = Bus(url, tracer_provider=tracer_provider, **defaults | (settings or {}))
        key = "customer" if ordered else None
        self.topic = Topic(
            "orders", model, key=key, ordered=ordered, partitions=PARTITIONS, encrypted=encrypted
        )
        self.groups = [f"group{number}" for number in range(groups)]
        for group in self.groups:
            self.bus.subscribe(self.topic, group=group, **self.limits | options)(self.handler())

    def handler(self) -> Callable[..., Any]:
        async def on_order(order: self.model) -> None:
            await pause()
            self._handle(order)

        return on_order

    async def open(self) -> None:
        await self.bus.__aenter__()

    async def close(self) -> None:
        try:
            await self.bus.delete_topic(self.topic)
        finally:
            await self.bus.__aexit__(None, None, None)

    async def publish(self, order: Order) -> None:
        await self.bus.publish(self.topic, order)

    def consuming(self, handle: Handler, *, prompt: bool) -> AbstractAsyncContextManager[object]:
        self._handle = handle
        return self.bus.running()

    async def backlog(self) -> int:
        counts = [await self.bus.stats(self.topic, group) for group in self.groups]
        return sum((c.ready or 0) + (c.in_flight or 0) + (c.dead or 0) for c in counts)
