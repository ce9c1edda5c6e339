"""What the brokers themselves say about leaders and rebalances, asked without unibus."""

import asyncio
import json
import re
import time
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime, timedelta
from http.client import HTTPConnection

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaError

_STABILIZED = re.compile(r"^(\d\d:\d\d:\d\d\.\d+) .*Stabilized group (\S+) generation", re.M)


@dataclass(frozen=True, order=True)
class Lead:
    """A replicated resource. `replicas` counts those that are up to date, the leader too."""

    resource: str
    node: int
    replicas: int


def leads(broker):
    """The queues, partitions, group coordinators, streams and consumers of a cluster."""
    ask = {"rabbitmq": _rabbitmq, "kafka": _kafka, "nats": _nats}[broker.name]
    return sorted(ask(broker))


def _rabbitmq(broker):
    rows = broker.ctl("list_queues", "name", "leader", "online", "--formatter", "json")
    for row in json.loads(rows):
        if "/wait-" not in row["name"] and not row["name"].endswith(("/dead", "/trial", "catalog")):
            leader = re.match(r"rabbit(\d+)@", row["leader"] or "")
            yield Lead(row["name"], int(leader[1]) if leader else -1, len(row["online"] or ()))


def _kafka(broker):
    async def ask():
        admin = AIOKafkaAdminClient(bootstrap_servers=[node.address for node in broker.nodes])
        try:
            await admin.start()
            found, offsets = [], 0
            for topic in await admin.describe_topics():
                name, partitions = topic["topic"], topic["partitions"]
                if name == "__consumer_offsets":
                    offsets = min(len(partition["isr"]) for partition in partitions)
                elif ".." not in name:
                    found += [
                        Lead(f"{name}/{p['partition']}", p["leader"], len(p["isr"]))
                        for p in partitions
                    ]
            for group, *_ in await admin.list_consumer_groups():
                node = await admin.find_coordinator(group)
                found.append(Lead(f"coordinator of {group}", node, offsets))
            return found
        except KafkaError:
            return []
        finally:
            await admin.close()

    return asyncio.run(ask())


def _nats(broker):
    # Only a leader knows how far its followers are.
    for node in broker.nodes:
        with closing(HTTPConnection("127.0.0.1", node.ports["monitor"], timeout=30)) as http:
            http.request("GET", "/jsz?accounts=true&streams=true&consumers=true")
            accounts = json.load(http.getresponse()).get("account_details", [])
        for stream in (s for account in accounts for s in account.get("stream_detail", [])):
            if "_dead_" in stream["name"] or "_retry_" in stream["name"]:
                continue
            for resource in (stream, *stream.get("consumer_detail", [])):
                cluster = resource.get("cluster", {})
                if cluster.get("leader") == f"n{node.index}":
                    followers = sum(peer["current"] for peer in cluster.get("replicas", []))
                    yield Lead(resource["name"], node.index, 1 + followers)


def rebalances(broker):
    """Each time that a Kafka group became stable: its id, and the monotonic time."""
    now, monotonic = datetime.now(), time.monotonic()
    for node in broker.nodes:
        for clock, group in _STABILIZED.findall(node.log.read_text(errors="replace")):
            logged = datetime.combine(now, datetime.strptime(clock, "%H:%M:%S.%f").time())
            yield group, monotonic - ((now - logged) % timedelta(days=1)).total_seconds()
