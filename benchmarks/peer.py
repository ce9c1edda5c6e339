"""Another process of the request cases: `python -m benchmarks.peer ask|respond URL NAMESPACE`.

It prints a line whenever it is ready, and reads how many requests to make. An empty line ends it.
"""

import asyncio
import sys
from typing import Any

from benchmarks.contenders.with_unibus import Unibus
from benchmarks.work import IN_FLIGHT, PARTITIONS, Order, orders
from unibus import Topic


class Peer(Unibus):
    async def publish(self, order: Order) -> None:
        await self.bus.request(self.topic, order, reply=Order)


async def main(role: str, url: str, namespace: str) -> None:
    peer = Peer(url, groups=0, settings={"namespace": namespace})

    async def echo(request: dict[str, Any]) -> dict[str, Any]:
        return request

    if role == "respond":
        topic = Topic(peer.topic.name, dict[str, Any], partitions=PARTITIONS)
        peer.bus.respond(topic, concurrency=IN_FLIGHT)(echo)
    async with peer.bus.running() if role == "respond" else peer.bus:
        print(flush=True)
        while count := (await asyncio.to_thread(sys.stdin.readline)).strip():
            await peer.publish_all(orders(int(count)))
            print(flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
