"""Promise 10, for bodies above the backend's limit."""

from __future__ import annotations

import random

from unibus import Retry
from unibus.testing.contract.checks import equal
from unibus.testing.contract.harness import Harness, failing
from unibus.testing.contract.registry import case


@case(10)
async def a_body_over_the_limit_survives_fan_out_retry_and_redrive(h: Harness) -> None:
    topic, bus = h.topic(), h.bus(blob_store=h.folder.as_uri())
    body = random.Random(0).randbytes(h.capabilities.max_message_bytes + 1)
    healthy = h.subscribe(bus, topic, group="healthy")
    broken = h.subscribe(bus, topic, failing(), group="broken", retry=Retry(2, delay=0.05))
    await h.start(bus)
    await bus.publish(topic, body, id="large")
    await h.handled(healthy, ["large"])
    await h.dead(topic, 1, "broken")
    dead_letters = bus.dead_letters(topic, "broken")
    (entry,) = await dead_letters.list()
    equal(await dead_letters.redrive(), 1, "The count of the redrive")
    await h.until(lambda: len(broken.runs) == 4, "two more attempts")
    bodies = [entry.body, *(run.body for run in healthy.runs + broken.runs)]
    equal([copy == body for copy in bodies], [True] * 6, "Which copies of the body are whole")
