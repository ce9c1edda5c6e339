"""Rescuing retries that fell due while their account was full.

The server fires a schedule once. If it cannot store the due copy then, the schedule stays in the
stream, and nothing delivers it while that server runs.
"""

from __future__ import annotations

from base64 import b64decode
from datetime import datetime

from unibus_nats import topology, wire
from unibus_nats.client.connection import Connection, Message
from unibus_nats.names import GroupNames

OVERDUE_SECONDS = 10.0
_PATIENCE = 2.0


async def fire_overdue(connection: Connection, names: GroupNames, *, thorough: bool) -> bool:
    """Do what the server should have done, and say whether nothing overdue is left.

    Unless `thorough`, this goes past the oldest schedule only if that one is overdue.
    """
    stream = names.retry_stream
    info = await topology.read_stream(connection, stream)
    now, state = datetime.fromisoformat(info["ts"]).timestamp(), info["state"]
    sequence, settled = state["first_seq"], True
    while state["messages"] and sequence <= state["last_seq"]:
        request = {"seq": sequence, "next_by_subj": names.waiting("*")}
        if not (found := await topology.get_messages(connection, stream, request)):
            break
        (message,) = found
        sequence = message["seq"] + 1
        headers = wire.parse(b64decode(message.get("hdrs", "")))
        due = wire.scheduled_for(headers)
        if due is None or now < due + OVERDUE_SECONDS:
            settled = settled and (due is None or now < due)
            if not thorough:
                break
            continue
        thorough = True
        # Every worker gives the copy this token, so the server stores it once.
        copy = wire.encode(wire.decode(headers), {"Nats-Msg-Id": f"due-{message['subject']}"})
        body = b64decode(message.get("data", ""))
        (result,) = await connection.exchange([(names.due, body, copy)], _PATIENCE)
        if not (isinstance(result, Message) and wire.confirms(result.data, stream)):
            return False
        removal = {"seq": message["seq"], "no_erase": True}
        await connection.call(f"STREAM.MSG.DELETE.{stream}", removal)
    return settled
