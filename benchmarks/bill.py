"""What one more unordered group, which has never retried, takes on the broker."""

import asyncio
import secrets

from benchmarks.contenders.with_unibus import Unibus
from benchmarks.tally import Tally
from benchmarks.work import orders
from localbrokers import Broker

LIMITS = {"rabbitmq": ("queues", 4), "kafka": ("partitions", 3)}


async def measure(broker: Broker) -> dict[str, int]:
    settings, counts = {"namespace": f"bench-{secrets.token_hex(5)}"}, []
    for groups in (1, 2):
        contender, tally = Unibus(broker.url, groups=groups, settings=settings), Tally(groups)
        async with contender.consuming(tally, prompt=False):
            await contender.publish_all(orders(1))
            await tally.complete()
            counts.append(await _count(broker))
    return {"taken": counts[1] - counts[0]}


async def _count(broker: Broker) -> int:
    if broker.name == "rabbitmq":
        listed = await asyncio.to_thread(broker.ctl, "list_queues", "--silent", "name")
        return len(listed.splitlines())
    from aiokafka.admin import AIOKafkaAdminClient

    admin = AIOKafkaAdminClient(bootstrap_servers=broker.url.removeprefix("kafka://"))
    await admin.start()
    try:
        return sum(len(t["partitions"]) for t in await admin.describe_topics())
    finally:
        await admin.close()
