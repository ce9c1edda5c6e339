"""Streams with a byte limit: a full one refuses, and handling its messages makes room again."""

import asyncio
import time
from base64 import b64decode
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from datetime import datetime

from unibus.driver import AccessDenied, Busy, Config, PublishRefused, UnibusError
from unibus.driver.model import GroupSpec, TopicSpec
from unibus_nats import backlog, resources, topology, wire
from unibus_nats.client.connection import Connection, Message, Request
from unibus_nats.names import GroupNames, Names
from unibus_nats.settings import NatsOptions

# Shares of a retry stream's limit. Between the two is room for what workers hold already, and above
# the second for workers that store copies at the same moment.
CROWDED, FULL = 0.5, 0.75
RECHECK_SECONDS = 10.0
TRIM_SECONDS = 0.25
OVERDUE_SECONDS = 10.0
_PATIENCE = 2.0
_BYTES_BESIDE_MESSAGE = 64

Results = list[UnibusError | None]


class Limits:
    def __init__(self, config: Config, names: Names) -> None:
        self.crowded: set[str] = set()
        """Retry streams whose groups must take nothing new from their topics for now."""
        self._config = config
        self._names = names
        self._trims = config.provision and bool(config.options_as(NatsOptions).max_bytes)
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._unlimited_until: dict[str, float] = {}
        self._next_trim: dict[str, float] = {}
        self._next_rescue: dict[str, float] = {}
        self._ran_out: dict[str, bool] = {}
        """Retry streams whose schedules may have failed to fire, and whether they still may."""

    async def park(
        self,
        connection: Connection,
        group: GroupSpec,
        requests: Sequence[Request],
        store: Callable[[Sequence[Request]], Awaitable[Results]],
    ) -> Results:
        """Store what fits in a retry stream, which would drop its oldest rather than refuse."""
        stream = self._names.group(group).retry_stream
        if time.monotonic() < self._unlimited_until.get(stream, 0):
            return await store(requests)
        async with self._locks[stream]:
            used, limit = await self._usage(connection, stream)
            if limit > 0:
                results: Results = []
                for subject, body, headers in requests:
                    size = len(subject) + len(body) + wire.size(headers or {})
                    size += _BYTES_BESIDE_MESSAGE
                    results.append(_refusal(stream, size, used, limit))
                    used += 0 if results[-1] else size
                self._judge(group, used, limit)
                fitting = [r for r, refusal in zip(requests, results, strict=True) if not refusal]
                stored = iter(await store(fitting))
                return [refusal or next(stored) for refusal in results]
        return await store(requests)

    def note(self, group: GroupSpec, *, full: bool) -> None:
        """Note whether a group's latest retries or dead letters found room."""
        if (stream := self._names.group(group).retry_stream) in self._ran_out or full:
            self._ran_out[stream] = full

    async def review(self, connection: Connection, group: GroupSpec) -> None:
        """See whether a group's retry stream has room again, and whether its retries fire."""
        if group.topic.ordered or group.temporary:
            return
        names, now = self._names.group(group), time.monotonic()
        if (stream := names.retry_stream) in self.crowded:
            self._judge(group, *await self._usage(connection, stream))
        if now >= self._next_rescue.setdefault(stream, now + RECHECK_SECONDS):
            self._next_rescue[stream] = now + RECHECK_SECONDS
            before = self._ran_out.get(stream)
            with suppress(AccessDenied):
                done = await _fire_overdue(connection, names, thorough=before is not None)
                if done and before is False and self._ran_out.get(stream) is False:
                    del self._ran_out[stream]

    async def trim(self, connection: Connection, topic: TopicSpec) -> None:
        """Delete from a full topic what every group has finished, and only a replay could want."""
        names, now = self._names.topic(topic.name), time.monotonic()
        if not self._trims or names.bound or now < self._next_trim.get(topic.name, 0):
            return
        self._next_trim[topic.name] = now + TRIM_SECONDS
        # First, so that whatever is stored meanwhile stays.
        state = (await topology.read_stream(connection, names.stream))["state"]
        infos = await topology.list_consumers(connection, names.stream)
        expected = {
            GroupNames(self._config, names, group).consumer(partition)
            for group in await topology.list_groups(connection, names)
            for partition in resources.partitions_of(topic)
        }
        if expected - {info["name"] for info in infos}:
            return  # There is no telling what a group is owed until its consumer is restored.
        owed = [message["seq"] for message in await backlog.first_owed(connection, infos)]
        keep = min([state["last_seq"] + 1, *owed])
        if state["messages"] and keep > state["first_seq"]:
            await topology.purge(connection, names.stream, {"seq": keep})
            self._config.notices.warn(
                topic,
                "trimmed",
                f'The NATS stream "{names.stream}" was full, so messages that every group had '
                "finished were deleted early and cannot be replayed. Raise its max_bytes.",
            )

    async def _usage(self, connection: Connection, stream: str) -> tuple[int, int]:
        used, limit = 0, -1
        with suppress(AccessDenied):
            if (info := await topology.find_stream(connection, stream)) is None:
                return used, limit
            used, limit = info["state"]["bytes"], info["config"]["max_bytes"]
        if limit <= 0:
            self._unlimited_until[stream] = time.monotonic() + RECHECK_SECONDS
        return used, limit

    def _judge(self, group: GroupSpec, used: int, limit: int) -> None:
        stream, notices = self._names.group(group).retry_stream, self._config.notices
        if 0 < limit * CROWDED < used:
            self.crowded.add(stream)
            notices.warn(
                group,
                "retries",
                f'The NATS stream "{stream}" is over half full of retries and delayed messages, so '
                "new messages wait until some of those are finished. Raise its max_bytes.",
            )
        elif stream in self.crowded:
            self.crowded.remove(stream)
            notices.clear(group, "retries")


def _refusal(stream: str, size: int, used: int, limit: int) -> UnibusError | None:
    if size > limit * (FULL - CROWDED):
        return PublishRefused(
            f'A message of {size} bytes is over a quarter of the NATS stream "{stream}", which '
            f"takes {limit}. Raise its max_bytes."
        )
    if used + size > limit * FULL:
        return Busy(f'The NATS stream "{stream}" is full. Raise its max_bytes.')
    return None


async def _fire_overdue(connection: Connection, names: GroupNames, *, thorough: bool) -> bool:
    """Do what the server should have done, and say whether nothing overdue is left.

    It fires a schedule once. If the account is full then, the schedule stays in the stream, and
    nothing delivers it while that server runs.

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
