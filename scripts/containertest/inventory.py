"""What a broker holds, by its own account. None of this goes through unibus."""

import asyncio
import json
from collections.abc import Callable
from contextlib import closing
from typing import Any

import boto3
import nats
import psycopg
from aiokafka.admin import AIOKafkaAdminClient

from . import podman


def _rabbitmq(url: str, container: str) -> list[str]:
    found = []
    for kind in ("queue", "exchange"):
        ask = ["rabbitmqctl", f"list_{kind}s", "name", "--quiet", "--formatter=json"]
        for row in json.loads(podman.run("podman", "exec", container, *ask)):
            if kind == "queue" or not (row["name"] == "" or row["name"].startswith("amq.")):
                found.append(f"{kind} {row['name']}")
    return found


def _kafka(url: str, container: str) -> list[str]:
    async def ask() -> list[str]:
        admin = AIOKafkaAdminClient(bootstrap_servers=url.removeprefix("kafka://"))
        await admin.start()
        try:
            topics = [f"topic {t}" for t in await admin.list_topics() if t != "__consumer_offsets"]
            return topics + [f"group {group[0]}" for group in await admin.list_consumer_groups()]
        finally:
            await admin.close()

    return asyncio.run(ask())


def _nats(url: str, container: str) -> list[str]:
    async def ask() -> list[str]:
        async with await nats.connect(url) as connection:
            streams = await connection.jetstream(timeout=30).streams_info()
            return [f"stream {stream.config.name}" for stream in streams]

    return asyncio.run(ask())


def _sqs(url: str, container: str) -> list[str]:
    session: Any = boto3.Session(region_name="us-east-1")
    endpoint = url.partition("endpoint=")[2]
    with (
        closing(session.client("sqs", endpoint_url=endpoint)) as sqs,
        closing(session.client("sns", endpoint_url=endpoint)) as sns,
    ):
        subscriptions = sns.list_subscriptions()["Subscriptions"]
        return [
            *(f"queue {queue}" for queue in sqs.list_queues().get("QueueUrls", [])),
            *(f"topic {topic['TopicArn']}" for topic in sns.list_topics()["Topics"]),
            *(f"subscription {each['SubscriptionArn']}" for each in subscriptions),
        ]


def _postgres(url: str, container: str) -> list[str]:
    """A deleted topic's row stays a day without its name, for publishes that commit late."""
    rows = ["SELECT 'topic ' || name FROM unibus.unibus_topics WHERE name IS NOT NULL"]
    for table in ("groups", "messages", "entries", "side_queues", "state"):
        rows.append(f"SELECT '{table} ' || left(t::text, 200) FROM unibus.unibus_{table} t")
    with psycopg.connect(url) as connection:
        return [line for (line,) in connection.execute(" UNION ALL ".join(rows))]


ASK: dict[str, Callable[[str, str], list[str]]] = {
    "rabbitmq": _rabbitmq,
    "kafka": _kafka,
    "nats": _nats,
    "sqs": _sqs,
    "postgres": _postgres,
}
