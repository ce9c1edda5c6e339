"""Which worker owns which partition of a group. Stored data: format version 2.

One record lists the group's workers, each with its partitions and the time of its latest renewal.
Every write names the revision that it replaces, so one that arrives late changes nothing.
"""

import json
import math
import time
import uuid
from base64 import b64decode
from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from unibus.driver import Busy
from unibus_nats import errors, topology
from unibus_nats.client.connection import Connection
from unibus_nats.errors import WRONG_SEQUENCE, code
from unibus_nats.names import OWNERS_FORMAT, GroupNames

# Shares of the lease. The core counts a whole lease from any moment at which it is given a message
# or has one extended. Those moments are within FRESH of a renewal, so others wait that much longer.
RENEW, FRESH = 1 / 6, 1 / 4
_PATIENCE = 1.0


class Member(NamedTuple):
    partitions: list[int]
    seconds: float
    """How long after a renewal the others may take its partitions."""
    leaving: bool = False
    renewed: float | None = None
    """By the server's clock. A writer leaves its own out: that is the time of the record."""


class OwnerRecord:
    """One worker's view of the record."""

    def __init__(self, connection: Connection, names: GroupNames) -> None:
        self.worker = uuid.uuid4().hex[:16]
        self.own: Member | None = None
        self.others: dict[str, Member] = {}
        """The other workers whose leases last."""
        self.renewed = -math.inf
        """When the latest confirmed write was sent."""
        self._connection = connection
        self._stream, self._subject = names.owners_stream, names.owners
        self._members: dict[str, Member] = {}
        self._seen: tuple[str, int] | None = None
        self._revision = 0

    async def read(self, ended: Collection[str] = ()) -> None:
        """`ended` are workers that are known to have stopped."""
        # The time comes first: a renewal that is missing from the record is later than this.
        info = await topology.read_stream(self._connection, self._stream)
        topology.require_format(info, OWNERS_FORMAT)
        if (latest := (info["created"], info["state"]["last_seq"])) != self._seen:
            await self._load()
            self._seen = latest
        now = datetime.fromisoformat(info["ts"]).timestamp()
        self.own = self._members.get(self.worker)
        self.others = {
            worker: member
            for worker, member in self._members.items()
            if now < (member.renewed or now) + member.seconds
            and worker != self.worker
            and worker not in ended
        }

    async def _load(self) -> None:
        request = {"last_by_subj": self._subject}
        found = await topology.get_messages(self._connection, self._stream, request)
        self._members, self._revision = {}, 0
        for message in found:
            stored = datetime.fromisoformat(message["time"]).timestamp()
            for worker, fields in json.loads(b64decode(message["data"])).items():
                member = Member(*fields)
                self._members[worker] = member._replace(renewed=member.renewed or stored)
            self._revision = message["seq"]

    async def write(self, own: Member | None) -> bool:
        """Replace what was last read. False if that may not have happened: read it again."""
        members = self.others | ({self.worker: own} if own else {})
        body = json.dumps(members, separators=(",", ":")).encode()
        condition = {"Nats-Expected-Last-Subject-Sequence": str(self._revision)}
        sent, self._seen = time.monotonic(), None
        (answer,) = await self._connection.request([(self._subject, body, condition)], _PATIENCE)
        if answer is None:
            raise Busy(f'The NATS stream "{self._stream}" did not answer. Is there a leader?')
        if code(result := json.loads(answer.data)) in WRONG_SEQUENCE:
            return False
        if "error" in result:
            raise errors.of_publish(result, self._stream)
        self.own, self.renewed = own, sent
        return True

    def share(self, partitions: int, held: int) -> int:
        """How many partitions are this worker's due, when it has `held`."""
        counts = {w: len(m.partitions) for w, m in self.others.items() if not m.leaving}
        if self.own is None and len(counts) >= partitions:
            return 0  # It stands by, and writes nothing.
        # The remainder stays with those that have the most, so that few partitions move.
        rank = sum((count, worker) > (held, self.worker) for worker, count in counts.items())
        each, remainder = divmod(partitions, len(counts) + 1)
        return each + (rank < remainder)

    def free(self, partitions: int) -> list[int]:
        """The partitions that no other worker owns."""
        taken = {number for member in self.others.values() for number in member.partitions}
        return [number for number in range(partitions) if number not in taken]
