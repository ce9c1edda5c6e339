"""A pass over a side queue, by sequence number. It needs no consumer and hides nothing."""

from base64 import b64decode
from collections.abc import Sequence

from unibus.driver import Browser, Delivery
from unibus_nats import topology, wire
from unibus_nats.client.connection import Connection
from unibus_nats.errors import Json, checked, code

# Answers are as large as the entries, and the server drops a client that falls far behind.
READ_AHEAD = 32


class NatsBrowser(Browser):
    def __init__(self, connection: Connection, stream: str, subject: str, last: int) -> None:
        self._connection = connection
        self._stream = stream
        self._subject = subject
        self._next = 1
        self._last = last

    async def next(self, limit: int) -> Sequence[Delivery]:
        entries: list[Json] = []
        while len(entries) < limit and self._next <= self._last:
            # One request skips any gap; what follows it is likely to be dense.
            found = await self._get([{"seq": self._next, "next_by_subj": self._subject}])
            if not found or (first := found[0]["seq"]) > self._last:
                self._next = self._last + 1
                break
            end = min(first + min(limit - len(entries), READ_AHEAD), self._last + 1)
            entries += found + await self._get([{"seq": seq} for seq in range(first + 1, end)])
            self._next = end
        return [
            Delivery(
                b64decode(entry.get("data", "")),
                wire.decode(wire.parse(b64decode(entry.get("hdrs", "")))),
                broker_id=f"{self._stream}-{entry['seq']}",
                handle=entry["seq"],
            )
            for entry in entries
        ]

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        path = f"STREAM.MSG.DELETE.{self._stream}"
        calls = [(path, {"seq": delivery.handle, "no_erase": True}) for delivery in deliveries]
        for delivery, answer in zip(deliveries, await self._connection.calls(calls), strict=True):
            # The code for an entry that another pass has removed is also that for a failure.
            if code(answer) is not None and await self._get([{"seq": delivery.handle}]):
                checked(answer, f'stream "{self._stream}"')

    async def close(self) -> None:
        """Nothing is held."""

    async def _get(self, requests: Sequence[Json]) -> list[Json]:
        found = await topology.get_messages(self._connection, self._stream, *requests)
        return [entry for entry in found if entry["subject"] == self._subject]
