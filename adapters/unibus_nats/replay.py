"""Moving a group back. A consumer cannot go back past its own start, so it is made anew."""

from unibus.driver import BrokerError, GroupSpec, Unsupported
from unibus_nats import backlog, resources, topology
from unibus_nats.client.connection import Connection
from unibus_nats.errors import Json
from unibus_nats.names import GroupNames
from unibus_nats.owners import OwnerRecord
from unibus_nats.resources import STREAM_ID
from unibus_nats.topology import Floors

_ROUNDS = 3


async def rewind(
    connection: Connection, names: GroupNames, group: GroupSpec, since: float, floors: Floors
) -> None:
    if names.bound:
        raise Unsupported(
            f'The group "{group.name}" is bound to a consumer, which unibus never changes. Remove '
            "the binding from resources, or replay into a new group with start."
        )
    stream = names.topic.stream
    consumers = [pair for pair in resources.consumers_of(names, group) if pair[0] == stream]
    target = await topology.sequence_at(connection, names, group, since)
    if group.topic.ordered:
        for info in await topology.read_consumers(connection, consumers):
            topology.verify_consumer(info, ordered=True)
        record = OwnerRecord(connection, names)
        await record.read()
        # A worker would go on with a key's later message while another began its first.
        if record.others:
            raise BrokerError(
                f'Stop the workers of "{group.name}" first: "{group.topic.name}" is ordered.'
            )
    for partition, info in enumerate(await topology.read_consumers(connection, consumers)):
        owed = backlog.finished_through(info) + 1
        if target >= owed and info["delivered"]["stream_seq"] < target:
            continue  # It has yet to get there.
        if group.topic.ordered and owed > 1:
            # Finished redrives are copies, and would come again beside their originals.
            request = {"filter": names.redrive(partition), "seq": owed}
            await topology.purge(connection, stream, request)
        floors.pop((resources.metadata(info).get(STREAM_ID, ""), info["name"]), None)
        await _restart(connection, stream, info["config"], min(target, owed))


async def _restart(connection: Connection, stream: str, config: Json, start: int) -> None:
    # If this is cut short, the next declaration restores the consumer, and nothing owed is lost.
    consumer = (stream, config["durable_name"])
    first = (await topology.read_stream(connection, stream))["state"]["first_seq"]
    config = topology.starting_at(config, start, first)
    for _ in range(_ROUNDS):
        await topology.delete_consumers(connection, [consumer])
        await topology.put_consumers(connection, [(stream, "create", config)])
        # A running worker may have restored it first, at its old place.
        (info,) = await topology.read_consumers(connection, [consumer])
        if info["config"].get("opt_start_seq", 1) <= start:
            return
    raise BrokerError(f'Workers keep restoring the consumer "{consumer[1]}". Stop them first.')
