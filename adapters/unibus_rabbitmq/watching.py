"""Noticing what the broker tells no consumer: a waiting hand-over, and a queue that has stopped."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NoReturn

from unibus.driver import BrokerError
from unibus_rabbitmq.client.connection import AmqpConnection
from unibus_rabbitmq.feed import Feed
from unibus_rabbitmq.layout import PARTITION_WINDOW

CLAIM_INTERVAL = 1.0
QUEUE_INTERVAL = 4.0
# The broker also counts no consumer during an election, and when the queue is slow to answer.
STRIKES = 3


async def watch_claims(
    connection: AmqpConnection,
    roll: str,
    workers: int,
    feeds: Callable[[], Iterable[Feed]],
    backed_up: Callable[[], set[Feed]],
    hand_back: Callable[[Feed], None],
) -> NoReturn:
    """Hand back each partition that another worker may be waiting for.

    When a worker with a better claim joins, the broker sends the owner no more, and moves the
    partition once the owner holds nothing. With a window of many messages, that could take hours.

    `roll` is a queue that each worker of the group consumes, and `workers` how many there were.
    `backed_up` gives the feeds with messages that this worker has had no room for.
    """
    starved: dict[Feed, int] = {}
    contested: dict[Feed, int] = {}
    """The latest delivery of each feed when a worker joined. A later one shows that it stays."""
    while True:
        await asyncio.sleep(CLAIM_INTERVAL)
        earlier, starved = starved, {}
        holding = [feed for feed in feeds() if feed.held and not feed.stopped]
        for feed in holding:
            # It has room, the queue has messages, and twice in a row none has come.
            latest = feed.latest
            if len(feed.held) < PARTITION_WINDOW and await connection.count(feed.queue):
                starved[feed] = latest
                if earlier.get(feed) == feed.latest:
                    hand_back(feed)
        # That sign is missing if this worker holds a full window, or all that there is.
        if holding:
            before, workers = workers, await connection.consumers(roll) or workers
            for feed, latest in contested.items():
                if feed.latest == latest and feed.held and not feed.busy:
                    hand_back(feed)  # It holds only an anchor, which nothing else would end.
            if workers > before:
                contested = {feed: feed.latest for feed in holding}
                for feed in backed_up():
                    hand_back(feed)


async def watch_queues(connection: AmqpConnection, quiet: Callable[[], Iterable[str]]) -> NoReturn:
    """Raise once a queue that this connection consumes keeps saying that it has no consumer.

    `quiet` names the queues that have delivered nothing since it was last called.
    """
    strikes: Counter[str] = Counter()
    while True:
        await asyncio.sleep(QUEUE_INTERVAL)
        earlier, strikes = strikes, Counter()
        for queue in quiet():
            if not await connection.consumers(queue):
                strikes[queue] = earlier[queue] + 1
            if strikes[queue] >= STRIKES:
                raise BrokerError(
                    f'The queue "{queue}" on {connection.peer} is not running: it has crashed, or '
                    "lost most of its replicas. See the broker's log."
                )
