"""Noticing messages that retention, a limit or a purge removed before a group was given them.

A consumer skips them without a word, but they leave a trace. Each message takes one sequence number
of the stream, and at least one delivery. So the *surplus* of sequences over deliveries rises only
when a message is skipped. A redelivery lowers it: a count can be too low, and is never invented.
"""

import asyncio
import uuid
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from unibus.driver import AccessDenied, Config, GroupSpec
from unibus_nats import resources, topology
from unibus_nats.client.connection import Connection
from unibus_nats.errors import Json
from unibus_nats.names import GroupNames
from unibus_nats.resources import CHECKED

REPORT = "unibus.report"
"""Beside a checkpoint that came with a loss: a token of that report, and of the one before."""
# A consumer has no conditional update. Of workers that write within this time, the last reports.
RACE_SECONDS = 0.25


class Checkpoint(NamedTuple):
    """Losses up to `sequence` are accounted for, and this was the surplus then."""

    sequence: int
    surplus: int


class LossDetector:
    """Workers share a checkpoint in the consumer's metadata, so that only one reports a loss."""

    def __init__(
        self, connection: Connection, config: Config, names: GroupNames, group: GroupSpec
    ) -> None:
        self._connection = connection
        self._notices = config.notices
        self._group = group
        self._stream = names.topic.stream
        self._consumers = [c for c in resources.consumers_of(names, group) if c[0] == self._stream]
        self._shares = config.provision and not (names.bound or group.temporary)
        self._bounds: tuple[int, int] | None = None
        self._created: list[str] = []
        self._own: Checkpoint | None = None
        self._shared: Checkpoint | None = None
        self._passed = [0] * len(self._consumers)
        """For each partition: a sequence up to which nothing waited at the last look."""

    def stop(self) -> None:
        self._consumers = []

    async def check(self) -> None:
        if not self._consumers:
            return
        # The stream comes first: what it has lost by now, a consumer cannot be given later.
        stream = await topology.read_stream(self._connection, self._stream)
        first, last = stream["state"]["first_seq"], stream["state"]["last_seq"]
        if (first, last) == self._bounds:
            return
        infos = await topology.read_consumers(self._connection, self._consumers)
        if not (self._group.topic.ordered or _gets_every_sequence(stream, infos[0])):
            self.stop()
            return
        if self._created != (created := [info["created"] for info in infos]):
            self._created, self._own, self._shared = created, None, None
            self._passed = [0] * len(infos)
        shared = _shared(infos[0])
        news = None if shared == self._shared else shared
        if self._group.topic.ordered:
            later = await topology.read_stream(self._connection, self._stream)
            lost, own = self._ordered(infos, first - 1, last, later["state"], news)
            # Other groups' redrives pass by. Once they had expired, they would look like losses.
            reached = max(*(_reached(info) for info in infos), shared.sequence if shared else 0)
            worth_sharing = own.sequence > reached and own.sequence == later["state"]["last_seq"]
        else:
            lost, own = self._unordered(infos[0], first - 1, news)
            worth_sharing = False
        ours = True
        try:
            if self._shares and lost > 0:
                ours = await self._claim(infos[0], own)
            elif self._shares and worth_sharing:
                await self._share(infos[0], own, {})
        finally:
            # Otherwise the next check goes on from the other worker's checkpoint.
            if ours:
                self._bounds, self._own, self._shared = (first, last), own, shared
                if lost > 0:
                    self._notices.lost(self._group, lost, _reason(stream))

    def _unordered(
        self, info: Json, removed: int, news: Checkpoint | None
    ) -> tuple[int, Checkpoint]:
        deliveries, reached = info["delivered"]["consumer_seq"], _reached(info)
        before = self._own or Checkpoint(reached, reached - deliveries)
        if news and news.sequence >= before.sequence:
            before = news
        elif news and self._own is None and self._shares:
            # A purge moves the consumer on by itself, also while the group has no worker.
            before = Checkpoint(news.sequence, min(news.surplus, before.surplus))
        now = Checkpoint(max(reached, removed), max(reached, removed) - deliveries)
        return now.surplus - before.surplus if removed > before.sequence else 0, now

    def _ordered(
        self, infos: Sequence[Json], removed: int, last: int, later: Json, news: Checkpoint | None
    ) -> tuple[int, Checkpoint]:
        """A partition skips the others' sequences, so only the sum over all of them tells.

        `removed` and `last` are from before the consumers were read, and `later` is the stream's
        state afterwards. What was removed in between may already be missing from their counts.
        """
        gone = later["first_seq"] - 1
        known = sum(info["delivered"]["consumer_seq"] + info["num_pending"] for info in infos)
        if self._own is None:
            lost = removed - max(*map(_reached, infos), news.sequence if news else 0)
        elif gone > min(self._passed):
            before = Checkpoint(*map(max, self._own, news or self._own))
            lost = min(last - known - before.surplus, gone - before.sequence)
        else:
            lost = 0
        self._passed = [
            max(passed, _reached(info), 0 if info["num_pending"] else last)
            for passed, info in zip(self._passed, infos, strict=True)
        ]
        idle = not any(info["num_pending"] for info in infos)
        return lost, Checkpoint(last if idle else max(removed, 0), later["last_seq"] - known)

    async def _claim(self, info: Json, checkpoint: Checkpoint) -> bool:
        """Share a checkpoint, and say whether this worker is the one to report up to it."""
        token, (previous, _) = uuid.uuid4().hex, _report(info)
        await self._share(info, checkpoint, {REPORT: f"{token} {previous}"})
        await asyncio.sleep(RACE_SECONDS)
        (info,) = await topology.read_consumers(self._connection, self._consumers[:1])
        standing, its_previous = _report(info)
        return standing in (token, previous) or its_previous != previous

    async def _share(self, info: Json, checkpoint: Checkpoint, more: dict[str, str]) -> None:
        entry = resources.checkpoint(info["config"].get("opt_start_seq", 0), *checkpoint)
        config = info["config"] | {"metadata": {**resources.metadata(info), **entry, **more}}
        try:
            await topology.put_consumers(self._connection, [(self._stream, "update", config)])
        except AccessDenied:
            self._shares = False


def _shared(info: Json) -> Checkpoint | None:
    with suppress(ValueError):
        start, sequence, surplus = map(int, resources.metadata(info).get(CHECKED, "").split())
        # A replay by an earlier version copies the metadata to a consumer that starts elsewhere.
        if start == info["config"].get("opt_start_seq", 0):
            return Checkpoint(sequence, surplus)
    return None


def _report(info: Json) -> tuple[str, str]:
    token, _, previous = resources.metadata(info).get(REPORT, "none").partition(" ")
    return token, previous


def _reached(info: Json) -> int:
    return int(info["delivered"]["stream_seq"])


def _gets_every_sequence(stream: Json, consumer: Json) -> bool:
    """Somebody else's stream or consumer may skip sequences on purpose."""
    return (
        stream["config"]["retention"] == "limits"
        and "mirror" not in stream["config"]
        and resources.filters_of(consumer) == [">"]
        and consumer["config"]["deliver_policy"] != "last_per_subject"
    )


def _reason(stream: Json) -> str:
    config = stream["config"]
    causes = [f"its retention of {config['max_age'] / 1e9:g} s"] if config["max_age"] else []
    if config["discard"] == "old":
        causes += [f"its {limit}" for limit in ("max_bytes", "max_msgs") if config[limit] > 0]
    return f'the NATS stream "{config["name"]}" lost them to {" or ".join([*causes, "a purge"])}'
