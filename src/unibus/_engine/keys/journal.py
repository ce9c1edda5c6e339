"""The journal: the side queue in which each partition's owner records what it has set aside.

A side queue has no order, and a former owner's write can land at any time. So each entry names the
one before it, and a partition's history is the chain that ends in its highest position. An owner
begins a higher epoch before it does anything, which leaves a late write on a dead branch.
"""

import asyncio
import contextlib
import tempfile
import zlib
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple, Self

from unibus._codec import wire
from unibus._engine.keys.spool import IN_MEMORY, Spool
from unibus.driver import Busy, Envelope, GroupSpec, NotFound, SideQueue, Stats, Transport

_HEADER = "unibus-journal"
_PAGE = 64

# What an entry says of its partition.
PARTIAL = "partial"
"""The next entry goes on with the same write, which counts only once it is whole."""
OPEN = "open"
LEFT = "left"
"""The owner has handed the partition over, with no handler running."""
CLOSED = "closed"
"""Nothing is aside, and nobody writes without beginning a new epoch."""


class Entry(NamedTuple):
    """Stored data. Its body is a piece of the partition's lines, compressed."""

    epoch: int = 0
    number: int = 0
    partition: int = 0
    state: str = CLOSED
    id: str = ""
    parent: str = ""
    """Empty in the first entry of a snapshot."""

    def envelope(self, data: bytes) -> Envelope:
        headers = {wire.ENTRY: self.id, _HEADER: " ".join(map(str, self)).strip()}
        return Envelope(zlib.compress(data, 1), headers, self.id)


class Reading:
    """One pass over a group's journal."""

    def __init__(self, group: GroupSpec) -> None:
        self.tips: dict[int, Entry] = {}
        """The end of each partition's history."""
        self.oldest: dict[int, Entry] = {}
        self._group = group
        self._entries: dict[str, tuple[Entry, int, int]] = {}
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115

    def __del__(self) -> None:
        self._file.close()

    @classmethod
    async def of(
        cls, transport: Transport, group: GroupSpec, floors: Mapping[int, Entry] | None = None
    ) -> Self:
        """Also removes the entries below `floors`, which are where whole snapshots begin."""
        self, browser = cls(group), await transport.browse(SideQueue(group, "aside"))
        try:
            while page := await browser.next(_PAGE):
                spent = []
                for delivery in page:
                    with contextlib.suppress(KeyError, ValueError, TypeError):  # Not one of ours.
                        epoch, number, part, *rest = delivery.headers[_HEADER].split()
                        entry = Entry(int(epoch), int(number), int(part), *rest)
                        if floors and entry[:2] < floors.get(entry.partition, entry)[:2]:
                            spent.append(delivery)
                        else:
                            self._keep(entry, delivery.body)
                if spent:
                    await browser.remove(spent)
        finally:
            await browser.close()
        for partition in self.tips:
            self.chain(partition)
        return self

    def _keep(self, entry: Entry, body: bytes) -> None:
        self._entries[entry.id] = entry, self._file.tell(), self._file.write(body)
        self.oldest[entry.partition] = min(entry, self.oldest.get(entry.partition, entry))
        if entry.state != PARTIAL:
            self.tips[entry.partition] = max(entry, self.tips.get(entry.partition, entry))

    def chain(self, partition: int) -> list[Entry]:
        """A partition's history, the oldest entry first."""
        chain = [self.tips[partition]] if partition in self.tips else []
        while chain and (parent := chain[-1].parent):
            if parent not in self._entries:  # Its owner has made a snapshot during the pass.
                raise Busy(
                    f"The journal of the keys that {self._group.topic.name}/{self._group.name} "
                    f"has set aside lacks an entry of partition {partition}."
                )
            chain.append(self._entries[parent][0])
        return chain[::-1]

    async def replay(self, partition: int, spool: Spool) -> None:
        rest = b""
        for entry in self.chain(partition):
            _, at, size = self._entries[entry.id]
            self._file.seek(at)
            *lines, rest = (rest + zlib.decompress(self._file.read(size))).split(b"\n")
            for text in lines:
                spool.apply(text + b"\n")
            await asyncio.sleep(0)


async def spools(transport: Transport, group: GroupSpec) -> AsyncIterator[tuple[Entry, Spool]]:
    """What each partition has aside, for someone who is not its owner."""
    try:
        reading = await Reading.of(transport, group)
    except NotFound:  # No worker that sets keys aside has declared the group yet.
        return
    for partition, tip in reading.tips.items():
        with contextlib.closing(Spool()) as spool:
            await reading.replay(partition, spool)
            if spool.keys:
                yield tip, spool


async def count(transport: Transport, group: GroupSpec, now: float) -> Stats:
    """What the journal adds to a broker's counts. It takes the anchors off."""
    ready = in_flight = delayed = keys = 0
    async for tip, spool in spools(transport, group):
        waiting = [len(backlog) for backlog in spool.keys.values() if backlog.due > now]
        keys, delayed = keys + len(waiting), delayed + sum(waiting)
        ready += spool.messages - sum(waiting) - (tip.state == LEFT)
        in_flight -= tip.state == OPEN
    return Stats(ready, in_flight, delayed, keys_aside=keys)


def added(stats: Stats, aside: Stats) -> Stats:
    ready, held = (stats.ready or 0) + (aside.ready or 0), stats.in_flight
    if held is not None:  # The anchor of an owner that has died is ready again.
        held += aside.in_flight or 0
        ready, held = ready + min(0, held), max(0, held)
    delayed, age = (stats.delayed or 0) + (aside.delayed or 0), stats.oldest_age
    if aside.keys_aside and ready <= 0 and not held:
        age = 0.0
    return Stats(max(0, ready), held, delayed, stats.dead, age, keys_aside=aside.keys_aside)
