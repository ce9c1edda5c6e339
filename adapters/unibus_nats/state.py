"""The namespace's shared state: a stream that keeps the last message of each subject."""

import json
import math
import time
from base64 import b64decode
from collections.abc import Callable, Mapping, Sequence

from unibus.driver import BrokerError, Config, NotFound, Resource, SharedState
from unibus_nats import topology
from unibus_nats.client.connection import Connection, Request
from unibus_nats.errors import of_publish
from unibus_nats.names import FORMAT, StateNames
from unibus_nats.resources import GROUP, latest_stream, metadata
from unibus_nats.settings import NatsOptions

_EXPIRING = {"Nats-TTL": "300"}
"""For heartbeats, and for the empty message that removes a key."""
_REREAD_AFTER = 60.0
_MAX_CATCH_UP = 512
_MAX_BYTES = 2**20
_PATIENCE = 5.0


class NatsState(SharedState):
    def __init__(self, config: Config, connection: Callable[[], Connection], copies: int) -> None:
        """`copies` are the replicas that a plan assumes."""
        self._names = StateNames(config.namespace)
        self._options = config.options_as(NatsOptions)
        self._connection = connection
        self._copies = copies
        self._entries: dict[str, str] = {}
        self._beats = self._names.subject("*", apart=True)
        self._view, self._sequence, self._reread_at = ("", True), 0, -math.inf
        subjects = [self._names.subject("*"), self._beats]
        self._stream = latest_stream(self._names.stream, subjects, self._options, _MAX_BYTES) | {
            "allow_msg_ttl": True,
            "metadata": {"unibus.format": FORMAT, "unibus.namespace": config.namespace},
        }

    def plan(self) -> Sequence[Resource]:
        settings = self._stream | {"num_replicas": self._copies}
        return [Resource("stream", self._names.stream, "groups, pauses and workers", settings)]

    async def declare(self) -> None:
        await topology.create_stream(self._connection(), self._stream, self._options.replicas)

    async def delete(self) -> None:
        await topology.delete_stream(self._connection(), self._names.stream)

    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        connection, stream = self._connection(), self._names.stream
        info = await topology.read_stream(connection, stream)
        # Heartbeats have subjects apart, if the stream takes those, so that they can be left out.
        apart = self._beats in info["config"]["subjects"]
        if changes:
            await self._write(changes, apart)
            info = await topology.read_stream(connection, stream)
        whole = self.whole or not apart
        last, now, entries = info["state"]["last_seq"], time.monotonic(), dict(self._entries)
        follows = (view := (info["created"], whole)) == self._view
        reread_at, wanted = self._reread_at, ">" if whole else self._names.subject("*")
        behind = last - self._sequence
        if not (follows and now < reread_at and behind >= 0) or (whole and behind > _MAX_CATCH_UP):
            listing = await topology.read_stream(connection, stream, {"subjects_filter": wanted})
            requests = ({"last_by_subj": s} for s in listing["state"].get("subjects") or ())
            messages = await topology.get_messages(connection, stream, *requests)
            entries, reread_at = {}, now + _REREAD_AFTER
        elif whole:
            numbers = ({"seq": n + 1} for n in range(self._sequence, last))
            messages = await topology.get_messages(connection, stream, *numbers)
        else:
            messages, after = [], self._sequence
            while after < last:
                request = {"seq": after + 1, "next_by_subj": wanted}
                messages += (found := await topology.get_messages(connection, stream, request))
                after = found[0]["seq"] if found else last
        for message in sorted(messages, key=lambda message: message["seq"]):
            text = b64decode(message.get("data", "")).decode(errors="replace")
            entries[self._names.key(message["subject"])] = text
        self._entries = {key: text for key, text in entries.items() if text}
        self._view, self._sequence, self._reread_at = view, last, reread_at
        return self._entries

    async def _write(self, changes: Mapping[str, str | None], apart: bool) -> None:
        connection, stream = self._connection(), self._names.stream
        requests: list[Request] = []
        for key, text in changes.items():
            beat = key.startswith(self.HEARTBEAT)
            subject = self._names.subject(key, apart=apart and beat)
            headers = dict(_EXPIRING) if text is None or beat else None
            requests.append((subject, (text or "").encode(), headers))
        for answer in await connection.request(requests, _PATIENCE):
            if answer is None:
                if await topology.find_stream(connection, stream) is None:
                    raise NotFound(f'NATS has no stream "{stream}".')
                raise BrokerError(f'The NATS stream "{stream}" did not answer. Is there a leader?')
            if "error" in (result := json.loads(answer.data)):
                raise of_publish(result, stream)

    async def topics(self) -> Mapping[str, Sequence[str]]:
        found: dict[str, list[str]] = {}
        for info in await topology.list_streams(self._connection(), self._names.everything):
            if topic := (labels := metadata(info)).get("unibus.topic"):
                found.setdefault(topic, []).extend([labels[GROUP]] if GROUP in labels else [])
        return found
