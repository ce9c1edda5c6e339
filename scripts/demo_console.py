"""Open the console on a busy shop, with a backlog and some failures. Ctrl-C ends it."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import itertools
import logging
import math
import os
import random
import secrets
import signal
import sys
import tempfile
import time
import uuid
from pathlib import Path

from pydantic import BaseModel

import localbrokers
from demo import broker
from unibus import Breaker, Bus, Message, Outgoing, Reject, Retry, Topic, UnibusError

BACKENDS = ("sqlite", "rabbitmq", "kafka", "nats", "sqs", "postgres")


class Order(BaseModel):
    order_id: str
    sku: str
    cents: int
    currency: str


class CardDeclined(Exception):
    pass


placed, paid, shipped = (Topic(f"order.{name}", Order) for name in ("placed", "paid", "shipped"))
STARTED = time.monotonic()
QUICKLY = Retry(attempts=3, delay=0.2)


def billing(bus: Bus) -> None:
    @bus.subscribe(placed, group="billing", retry=QUICKLY, concurrency=4)
    async def charge(message: Message[Order]) -> None:
        order = message.payload
        await asyncio.sleep(0.05)
        if order.currency != "EUR":
            raise Reject(f"no account takes {order.currency}")
        if order.cents % 41 == 0:
            raise CardDeclined(f"the bank declined {order.cents} cents for {order.order_id}")
        await bus.publish(paid, order, key=message.key)


def warehouse(bus: Bus) -> None:
    @bus.subscribe(paid, group="shipping", concurrency=1)
    async def ship(message: Message[Order]) -> None:
        await asyncio.sleep(0.3)  # Slower than the orders come.
        await bus.publish(shipped, message.payload, key=message.key)

    @bus.subscribe(placed, group="inventory", concurrency=1)
    async def reserve(order: Order) -> None:
        await asyncio.sleep(0.09)

    @bus.subscribe(shipped, group="emails", retry=QUICKLY)
    async def notify(order: Order) -> None:
        if order.cents % 23 == 0:
            raise TimeoutError("the mail server did not answer in 30 s")

    @bus.subscribe(shipped, group="tracking", breaker=Breaker(on=ConnectionError, failures=3))
    async def track(order: Order) -> None:
        if (time.monotonic() - STARTED) % 120 < 80:
            raise ConnectionError("the carrier's API answers 503")

    @bus.subscribe(placed, group="audit")
    async def keep(body: bytes) -> None:
        await asyncio.sleep(0.2)

    @bus.subscribe(paid, group="loyalty")
    async def award(order: Order) -> None:
        pass


def reports(bus: Bus) -> None:
    """Declared, and never run."""

    @bus.subscribe(paid, group="analytics")
    async def tally(order: Order) -> None:
        pass


def order(number: int, dice: random.Random) -> Outgoing[object]:
    key = f"order-{number}"
    made = Order(
        order_id=key,
        sku=dice.choice(["kettle", "teapot", "grinder", "scales"]),
        cents=dice.randrange(500, 20_000),
        currency="XTS" if number % 53 == 0 else "EUR",
    )
    body = made.model_dump_json()
    if number % 97 == 0:  # Something to mend by editing.
        body = body.replace(str(made.cents) + ",", f'"{made.cents / 100:.2f} EUR",')
    headers = {"shop": dice.choice(["berlin", "lisbon"]), "request-id": secrets.token_hex(6)}
    return Outgoing(body.encode(), key=key, headers=headers)


async def sell(bus: Bus) -> None:
    dice, numbers = random.Random(1), itertools.count(10_000)
    await bus.publish_many(placed.name, [order(next(numbers), dice) for _ in range(300)])
    while True:
        await asyncio.sleep(0.5)
        rush = round(4 + 3 * math.sin(time.monotonic() / 6))
        await bus.publish_many(placed.name, [order(next(numbers), dice) for _ in range(rush)])


async def perform(url: str, arguments: list[str]) -> int:
    task, namespace = asyncio.current_task(), f"shop-{uuid.uuid4().hex[:4]}"
    assert task is not None
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    shop, *workers = (Bus(url, namespace=namespace, grace=1) for _ in range(4))
    for register, bus in zip((reports, billing, billing, warehouse), (shop, *workers), strict=True):
        register(bus)
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(shop)
        for topic in (placed, paid, shipped):
            stack.push_async_callback(shop.delete_topic, topic)
        for bus in workers:
            await stack.enter_async_context(bus.running())
        await shop.pause(paid, "loyalty")
        console = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "unibus", "console", "--allow-actions", *arguments),
            env={**os.environ, "UNIBUS_URL": url, "UNIBUS_NAMESPACE": namespace},
        )
        try:
            async with asyncio.TaskGroup() as tasks:
                selling = tasks.create_task(sell(shop))
                status = await console.wait()
                selling.cancel()
                return status
        finally:
            with contextlib.suppress(ProcessLookupError):
                console.terminate()
            await console.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the console.")
    parser.add_argument("backend", type=str.lower, choices=BACKENDS)
    options, arguments = parser.parse_known_args()
    # The settings of a real deployment must not reach the demo.
    for name in list(os.environ):
        if name.startswith("UNIBUS_") and not name.startswith(("UNIBUS_TEST_", "UNIBUS_BROKERS_")):
            del os.environ[name]
    logging.getLogger("unibus").setLevel(logging.CRITICAL)  # The failures are on purpose.
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            broker(options.backend, Path(folder)) as url,
            contextlib.chdir(folder),
        ):
            return asyncio.run(perform(url, arguments))
    except (UnibusError, localbrokers.Unavailable) as error:
        print(f"The demo failed: {error}", file=sys.stderr)
        return 1
    except (KeyboardInterrupt, asyncio.CancelledError):
        return 0


if __name__ == "__main__":
    sys.exit(main())
