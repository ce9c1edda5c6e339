"""The work that every contender does, and how much of it."""

import itertools
import json
import os
import random
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

IN_FLIGHT = 256
PARTITIONS = 8
KEYS = 64
SMALL, LARGE = 256, 16 * 1024

BROKERS = ("rabbitmq", "nats", "kafka")
SCALED = ("sqlite", *BROKERS)

MESSAGES = {"rabbitmq": 4000, "nats": 8000, "kafka": 32_000, "memory": 20_000, "sqs": 400}
"""Messages in a timed run, which takes about half a second. Slower cases send a fraction."""

LAPS = 2
"""How often a round repeats the cases that have CPU targets."""

SERIAL_TURNS, SERIAL_TURN = 16, 32
"""Awaited publishes: so many turns of so many."""

RATES = {"low": 200, "high": 1000}
"""Publishes a second in the latency cases."""
LATENCY_TURNS, LATENCY_TURN = {"low": 12, "high": 6}, 0.1
"""So many turns of so many seconds."""

SCALE_MESSAGES = {"sqlite": 2000, "rabbitmq": 1500, "nats": 3000, "kafka": 8000}
SCALE_PARKED = 300
SCALE_LAPS = 9

SCENARIOS = {
    "keys": (*SCALED, "sqs"),
    "stalls": (*SCALED, "sqs"),
    "batches": SCALED,
    "delays": SCALED,
    "buffers": SCALED,
    "long-job": ("kafka",),
    # Last, because its topics weigh on the broker from then on.
    "subscriptions": (*SCALED, "sqs"),
}
"""The cases of scenarios.py, each with its backends."""


class Order(BaseModel):
    number: int
    customer: str
    amount: float
    express: bool
    items: list[str]
    note: str


def orders(count: int, size: int = SMALL) -> Iterator[Order]:
    """Orders numbered from 0, each exactly `size` bytes as JSON."""
    for number in range(count):
        order = Order(
            number=number,
            customer=f"customer-{number % KEYS}",
            amount=19.99,
            express=True,
            items=["tea", "milk", "bread"],
            note="",
        )
        order.note = "x" * (size - len(order.model_dump_json()))
        yield order


class Document(Order):
    """An order that carries a large JSON value."""

    data: Any


def documents(count: int, path: str | None) -> Iterator[Document]:
    """The lines of a file over and over, or else generated values of 1 to 26 kB."""
    values = read_lines(path) if path else [_generated(size) for size in range(1, 27)]
    random.Random(0).shuffle(values)
    for order, data in zip(orders(count), itertools.cycle(values)):
        yield Document(**dict(order), data=data)


def read_lines(path: str) -> list[Any]:
    values = [json.loads(line) for line in Path(path).read_bytes().splitlines() if line.strip()]
    if not values:
        raise ValueError("it has no lines")
    return values


def _generated(kilobytes: int) -> dict[str, Any]:
    """Many short fields, as a webhook has. They cost more to parse than one long string."""
    links = {f"link_{n:02}": f"https://example.com/things/{n:02}" for n in range(18)}
    part = links | {f"count_{n}": 1000 + n for n in range(10)} | {"open": True, "parent": None}
    return {"parts": [part] * kilobytes}


def headers() -> dict[str, str]:
    """The CloudEvents attributes that unibus gives every message."""
    return {
        "ce-specversion": "1.0",
        "ce-id": os.urandom(16).hex(),
        "ce-source": "unibus",
        "ce-type": "orders",
        "ce-time": datetime.now(UTC).isoformat(),
    }
