"""What a group has yet to finish: how much, and since when."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from unibus.driver import AccessDenied, GroupSpec, Stats
from unibus_nats import resources, topology
from unibus_nats.client.connection import Connection
from unibus_nats.errors import Json
from unibus_nats.names import GroupNames


async def stats(connection: Connection, names: GroupNames, group: GroupSpec) -> Stats:
    infos = await topology.read_consumers(connection, resources.consumers_of(names, group))
    dead, _ = await _count(connection, names.dead_stream, names.side_queue("dead"))
    due = parked = 0
    if not group.topic.ordered:
        due, parked = await _count(connection, names.retry_stream, names.due)
    age = None
    with suppress(AccessDenied):
        busy = [info for info in infos if info["num_pending"] or info["num_ack_pending"]]
        now = datetime.fromisoformat(infos[0]["ts"])
        stored = [datetime.fromisoformat(m["time"]) for m in await first_owed(connection, busy)]
        age = (now - min([now, *stored])).total_seconds()
    return Stats(
        ready=sum(info["num_pending"] for info in infos),
        in_flight=sum(info["num_ack_pending"] for info in infos) if group.topic.durable else None,
        delayed=max(0, parked - due),
        dead=dead,
        oldest_age=age,
    )


def finished_through(info: Json) -> int:
    """A sequence up to which a consumer is owed nothing."""
    if not info["num_ack_pending"]:
        return int(info["delivered"]["stream_seq"])
    return int(max(info["ack_floor"]["stream_seq"], info["config"].get("opt_start_seq", 1) - 1))


async def first_owed(connection: Connection, infos: Sequence[Json]) -> list[Json]:
    """The sequence and time of the first unfinished message on each of these consumers' filters."""
    found = []
    for info in infos:  # One at a time, since each answer has a whole message.
        stream, config = info["stream_name"], info["config"]
        place: Json = {"seq": finished_through(info) + 1}
        if place["seq"] == 1 and config["deliver_policy"] in ("new", "by_start_time"):
            # Its floor is zero until the first acknowledgement.
            place = {"start_time": config.get("opt_start_time", info["created"])}
        requests = [place | {"next_by_subj": subject} for subject in resources.filters_of(info)]
        messages = await topology.get_messages(connection, stream, *requests)
        found += [{"seq": message["seq"], "time": message["time"]} for message in messages]
    return found


async def _count(connection: Connection, stream: str, subject: str) -> tuple[int, int]:
    """A stream's messages on one subject, and on all."""
    state = (await topology.read_stream(connection, stream, {"subjects_filter": subject}))["state"]
    return state.get("subjects", {}).get(subject, 0), state["messages"]
