"""What each feature costs, beside a baseline: `python -m benchmarks.features JSON`.

One case, which prints its figures. The two sides alternate, since the machine's speed drifts.
"""

import asyncio
import gc
import json
import logging
import os
import sys
from dataclasses import dataclass, field
from typing import Any

from benchmarks import contenders, work
from benchmarks.contenders import variants as v
from benchmarks.contenders.base import Contender
from benchmarks.contenders.with_unibus import Unibus
from benchmarks.meter import Meter
from benchmarks.tally import Tally, expect_backlog

_WARM_UP = 16
_LARGE = {"kafka": 1000}
"""The most large messages in a run, where that is not 400."""


@dataclass
class Feature:
    title: str
    ours: type[Unibus]
    messages: int
    """Enough for about half a second, against which starting and stopping are small."""
    limit: float | None = None
    """The target: its CPU for a small message over the baseline's."""
    baseline: type[Unibus] | str = Unibus
    against: str = "an async handler"
    counted: tuple[str, ...] = ("consume",)
    broker: str = "nats"
    store: str | None = None
    """A second backend that it needs."""
    options: dict[str, Any] = field(default_factory=dict)


_PUBLISH = {"counted": ("publish",), "against": "`publish`"}
_BOTH = {"counted": ("publish", "consume"), "against": "`publish` and handler"}
_CONFLUENT = {"broker": "kafka", "baseline": "confluent", "against": "confluent-kafka"}
_RABBITMQ = {"broker": "rabbitmq", "title": "A plain `def` on RabbitMQ", "ours": v.Def}

FEATURES = {
    "kafka-batches": Feature("Batches of 500 on Kafka", v.Batches, 32_000, 2, **_CONFLUENT),
    "kafka-single": Feature("Single messages on Kafka", Unibus, 32_000, 3, **_CONFLUENT),
    "batch": Feature("Batches of 500", v.Batches, 8000, 0.7),
    "dedup-sqlite": Feature("Dedup in SQLite", v.Deduplicated, 4000, 2.5, store="sqlite"),
    "dedup-redis": Feature("Dedup in Redis", v.Deduplicated, 4000, 2.5, store="redis"),
    "dedup-postgres": Feature("Dedup in PostgreSQL", v.Deduplicated, 4000, 2.5, store="postgres"),
    "def": Feature("A plain `def`", v.Def, 4000, 2),
    "dependency": Feature("A plain `def` with a plain dependency", v.Dependent, 4000, 2.5),
    "retry": Feature("A retry and its second call", v.Retried, 2000, 6),
    "dead": Feature("A dead letter", v.Dead, 2000, 6),
    "celery": Feature(messages=2000, baseline="celery", against="Celery", **_RABBITMQ),
    "dramatiq": Feature(messages=2000, baseline="dramatiq", against="Dramatiq", **_RABBITMQ),
    "outbox": Feature("The outbox", v.ThroughOutbox, 500, store="postgres", **_PUBLISH),
    "inbox": Feature("The inbox", v.ThroughInbox, 500, store="postgres"),
    "sync": Feature(
        "`bus.sync.publish`", v.Sync, 1000, None, v.Serial, "one awaited at a time", ("publish",)
    ),
    "request": Feature("A request, for the asker", v.Asking, 2000, **_PUBLISH),
    "askers": Feature(
        "The same among four asking processes",
        v.Asking,
        1000,
        1.25,
        v.Asking,
        "one alone",
        ("publish",),
        options={"others": 3},
    ),
    "tracing": Feature("Tracing every message", v.Traced, 2000, **_BOTH),
    "on-sqlite": Feature("SQLite as the backend", Unibus, 4000, store="sqlite", **_BOTH),
    "encrypted": Feature("An encrypted topic", v.Encrypted, 4000, **_BOTH),
    "slots": Feature("Slots, kept in Redis", v.Slots, 1000, store="redis", **_BOTH),
    "per": Feature("`per=`, with 64 tenants", v.Tenants, 4000),
    "catch-up": Feature(
        "A key that is set aside and catches up", v.CatchingUp, 2000, None, v.OneKey, "one key"
    ),
}


async def cost(
    contender: Contender, batch: list[work.Order], feature: Feature, meter: Meter
) -> float:
    """µs of CPU for a message, on the sides that count."""
    publishing, consuming = (
        meter if side in feature.counted else Meter(False) for side in ("publish", "consume")
    )
    await contender.open()
    try:
        await contender.publish_all(batch[:_WARM_UP])
        gc.collect()
        with publishing:
            await contender.publish_all(batch[_WARM_UP:])
        if not isinstance(contender, v.Asking):
            await expect_backlog(contender, len(batch))
        if "consume" in feature.counted:
            tally = Tally(len(batch))
            # Until it has stopped, because acknowledgements and dead letters follow the handler.
            with consuming:
                async with contender.consuming(tally, prompt=False):
                    await tally.complete()
            tally.verify()
            await expect_backlog(contender, 0)
    finally:
        await contender.close()
    return meter.figures(len(batch) - _WARM_UP)["cpu_us"]


async def measure(order: dict[str, Any]) -> dict[str, Any]:
    """For each input, a pair for each round: the feature's cost and the baseline's."""
    feature, url = FEATURES[order["case"]], order["url"]
    baseline, ours = feature.baseline, {"url": url} | feature.options
    if isinstance(baseline, str):
        baseline = contenders.load(baseline, feature.broker)
    if feature.store:
        ours["url" if feature.ours is Unibus else "store"] = order["store"]
    small = _WARM_UP + max(1, round(feature.messages * order["size"]))
    large = min(feature.messages // 4, _LARGE.get(feature.broker, 400))
    large = _WARM_UP + max(1, round(large * order["size"]))
    inputs = {"small": work.orders(small), "large": work.documents(large, order["payloads"])}
    figures: dict[str, Any] = {"from_file": bool(order["payloads"])}
    for name, messages in inputs.items():
        batch, pairs = list(messages), []
        model = type(batch[0])
        # Or each full collection would walk the input, at the expense of whoever is running.
        gc.freeze()
        # No target depends on the large ones, so they run once.
        for _ in range(order["rounds"] if name == "small" else 1):
            meter = Meter(order["profile"])
            mine = await cost(feature.ours(**ours, model=model), batch, feature, meter)
            if order["profile"]:
                return meter.figures(len(batch) - _WARM_UP)
            theirs = await cost(baseline(url, model=model), batch, feature, Meter(False))
            pairs.append((mine, theirs))
        figures[name] = pairs
    return figures


def main() -> None:
    order, factory = json.loads(sys.argv[1]), None
    logging.basicConfig(filename=os.devnull)
    logging.getLogger("unibus").setLevel(logging.INFO)
    if order["loop"] == "uvloop":
        import uvloop

        factory = uvloop.new_event_loop
    with asyncio.Runner(loop_factory=factory) as runner:
        print(json.dumps(runner.run(measure(order))), file=sys.__stdout__)


if __name__ == "__main__":
    main()
