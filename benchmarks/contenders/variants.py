"""unibus used in other ways than with one async handler and `publish`."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Annotated, Any, ClassVar

from benchmarks.contenders.base import Handler, pause
from benchmarks.contenders.with_unibus import Unibus
from benchmarks.tally import PATIENCE, Miscount
from benchmarks.work import Order
from unibus import Batch, Dedup, Depends, Message, Reject, Retry


class Batches(Unibus):
    limits: ClassVar = {"batch_size": 500}

    def handler(self) -> Callable[..., Any]:
        async def on_orders(batch: Batch[self.model]) -> None:
            await pause()
            for order in batch.payloads:
                self._handle(order)

        return on_orders


class Deduplicated(Unibus):
    def __init__(self, url: str, store: str, **options: Any) -> None:
        super().__init__(url, dedup=Dedup(store), **options)


class Def(Unibus):
    limits: ClassVar = {}

    def handler(self) -> Callable[..., Any]:
        def on_order(order: self.model) -> None:
            self._handle(order)

        return on_order


class Dependent(Def):
    def handler(self) -> Callable[..., Any]:
        def handle() -> Handler:
            return self._handle

        def on_order(order: self.model, handle: Annotated[Handler, Depends(handle)]) -> None:
            handle(order)

        return on_order


class Retried(Unibus):
    limits: ClassVar = Unibus.limits | {"retry": Retry(delay=0.1)}

    def handler(self) -> Callable[..., Any]:
        async def on_order(message: Message[self.model]) -> None:
            await pause()
            if message.attempt == 1:
                raise ConnectionError("The first call fails on purpose.")
            self._handle(message.payload)

        return on_order


class Dead(Unibus):
    rejected = 0

    def handler(self) -> Callable[..., Any]:
        async def on_order(order: self.model) -> None:
            await pause()
            self._handle(order)
            self.rejected += 1
            raise Reject("On purpose.")

        return on_order

    async def backlog(self) -> int:
        return await super().backlog() - self.rejected


class Traced(Unibus):
    def __init__(self, url: str, **options: Any) -> None:
        from benchmarks.trial import tracer_provider

        super().__init__(url, tracer_provider(), **options)


class Encrypted(Unibus):
    def __init__(self, url: str, **options: Any) -> None:
        super().__init__(url, encrypted=True, settings={"encryption_keys": "A" * 43}, **options)


class Slots(Unibus):
    def __init__(self, url: str, store: str, **options: Any) -> None:
        super().__init__(url, settings={"store": store}, **options)

    async def publish(self, order: Order) -> None:
        await self.bus.publish(self.topic, order, slot=str(order.number))


class Tenants(Unibus):
    """The rate is never reached, so this is the cost of keeping count."""

    limits: ClassVar = Unibus.limits | {"per": lambda m: m.payload.customer, "rate": "1000000/s"}


class Serial(Unibus):
    async def publish_all(self, orders: Iterable[Order]) -> None:
        for order in orders:
            await self.publish(order)


class Sync(Unibus):
    async def publish_all(self, orders: Iterable[Order]) -> None:
        await asyncio.to_thread(lambda: [self.bus.sync.publish(self.topic, o) for o in orders])

    async def close(self) -> None:
        await asyncio.to_thread(self.bus.sync.close)
        await super().close()


class _Transactional(Def):
    def __init__(self, url: str, store: str, **options: Any) -> None:
        from sqlalchemy import create_engine

        self.engine = create_engine(store.replace("://", "+psycopg://", 1), pool_size=16)
        super().__init__(url, **options)

    async def open(self) -> None:
        from unibus.outbox import Outbox

        await super().open()
        self.outbox = Outbox(self.bus, self.engine)
        await self.outbox.create_tables()

    async def close(self) -> None:
        await super().close()
        self.engine.dispose()


class ThroughOutbox(_Transactional):
    async def publish_all(self, orders: Iterable[Order]) -> None:
        for order in orders:
            with self.engine.begin() as connection:
                self.outbox.add(connection, self.topic, order)
        async with self.outbox.relaying(), asyncio.timeout(PATIENCE):
            while (await self.outbox.stats()).ready:
                await asyncio.sleep(0.05)


class ThroughInbox(_Transactional):
    def handler(self) -> Callable[..., Any]:
        from sqlalchemy.orm import Session

        from unibus.outbox import Inbox

        @Inbox(self.bus, self.engine).handler
        def on_order(order: self.model, session: Session) -> None:
            self._handle(order)

        return on_order


class OneKey(Unibus):
    def __init__(self, url: str, **options: Any) -> None:
        super().__init__(url, ordered=True, **options)
        self.published = 0

    async def publish_all(self, orders: Iterable[Order]) -> None:
        mine = [order.model_copy(update={"customer": "ann"}) for order in orders]
        self.published += len(await self.bus.publish_many(self.topic, mine))


class CatchingUp(OneKey):
    """A dead letter holds the key until all its messages are aside, and is then redriven."""

    limits: ClassVar = Unibus.limits | {"retry": Retry(attempts=1)}
    broken = True

    def handler(self) -> Callable[..., Any]:
        async def on_order(order: self.model) -> None:
            await pause()
            if self.broken:
                raise ConnectionError("On purpose.")
            self._handle(order)

        return on_order

    @contextlib.asynccontextmanager
    async def consuming(self, handle: Handler, *, prompt: bool) -> AsyncIterator[None]:
        group = self.topic, self.groups[0]
        async with super().consuming(handle, prompt=prompt):
            async with asyncio.timeout(PATIENCE):
                while True:
                    stats = await self.bus.stats(*group)
                    if stats.dead and (stats.delayed or 0) >= self.published - 1:
                        break
                    await asyncio.sleep(0.1)
            self.broken = False
            await self.bus.dead_letters(*group).redrive()
            yield


class Asking(Unibus):
    """`publish` is a request. Another process responds, and `others` more ask as many."""

    def __init__(self, url: str, others: int = 0, **options: Any) -> None:
        super().__init__(url, groups=0, **options)
        self._roles = ["respond"] + ["ask"] * others
        self._peers: list[asyncio.subprocess.Process] = []

    async def open(self) -> None:
        await super().open()
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
        for role in self._roles:
            command = sys.executable, "-m", "benchmarks.peer", role, self.url, self.name
            self._peers.append(await asyncio.create_subprocess_exec(*command, **pipes))
        await self._hear(self._peers)

    async def close(self) -> None:
        for peer in reversed(self._peers):
            await peer.communicate(b"\n")
        await super().close()

    async def publish(self, order: Order) -> None:
        if await self.bus.request(self.topic, order, reply=self.model) != order:
            raise Miscount("a request got another's reply")

    async def publish_all(self, orders: Iterable[Order]) -> None:
        orders = list(orders)
        for peer in self._peers[1:]:
            peer.stdin.write(b"%d\n" % len(orders))
        await super().publish_all(orders)
        await self._hear(self._peers[1:])

    async def _hear(self, peers: Iterable[asyncio.subprocess.Process]) -> None:
        for peer in peers:
            if not await peer.stdout.readline():
                raise ChildProcessError("A process that asks or responds has ended.")
