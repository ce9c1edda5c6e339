"""What an outcome sends: a copy that is parked for later, a dead letter, or a reply."""

import asyncio
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from unibus._api.dead_letter import DeadLetter, read_entry
from unibus._api.message import Outgoing
from unibus._api.topic import reply_topic
from unibus._codec import wire
from unibus._engine.conditions import RECENT
from unibus._engine.consume.job import Job
from unibus._engine.publish.envelopes import copy_envelope, to_envelope
from unibus._engine.runtime import Runtime
from unibus._engine.steps.attempt import Attempt, Dead, Reply, Wait
from unibus._util.faults import Backoff
from unibus._util.logs import log, traceback_of
from unibus._util.text import describe_error, printable, withheld_text
from unibus.driver import Delivery, Destination, Envelope, GroupSpec, SideQueue
from unibus.errors import REFUSED, InvalidMessage, PublishError, UnibusError

_MAX_ERROR = 2048
_MAX_TRACEBACK = 6144
_MAX_ENCRYPTED_TRACEBACK = 3840  # In Base64 and with the error, it takes as much room.
_AFTER_REFUSAL = 5.0
_ASKER = re.compile(r"asker-[0-9a-f]{32}(?=\.)")


class CopyWriter:
    """Waits for the broker's confirmation through an outage of any length."""

    def __init__(self, runtime: Runtime, group: GroupSpec, label: str) -> None:
        self._runtime = runtime
        self._group = group
        self._label = label
        self._replies = {e: reply_topic(group.topic.name, encrypted=e) for e in (False, True)}
        what = f"Storing retries and dead letters for {label}"
        self.fault = runtime.conditions.fault(label, what)

    async def park(self, job: Job, wait: Wait) -> bool:
        """Store a copy for this group, due later. False if the broker will never take it."""
        headers = _routed(job, job.copy_headers(wait))
        until = self._runtime.clock.now() + (wait.delay or 0)
        headers[wire.NOT_BEFORE] = wire.format_time(until + 1e-6)
        copy = copy_envelope(job.delivery.body, headers)
        copy.not_before = until
        if (refusal := await self._send(self._group, copy)) is not None:
            text = f"Message {job.attempt.id!r} waits in this worker, not on the broker. {refusal}"
            self._runtime.conditions.show(self._label, "not parked", text, RECENT)
        return refusal is None

    def dead_headers(self, job: Job, dead: Dead) -> dict[str, str]:
        headers = job.copy_headers() | {
            wire.ATTEMPT: str(job.attempt.number),
            wire.ENTRY: wire.new_id(),
            wire.FAILED_AT: wire.format_time(self._runtime.clock.now()),
            wire.ERROR: wire.clipped(dead.error, _MAX_ERROR),
            wire.TRACEBACK: wire.clipped(_trace(dead), _MAX_TRACEBACK, keep_end=True),
        }
        if (whole := dead.whole) is None:
            return headers
        error = wire.clipped(whole.error, _MAX_ERROR)
        trace = wire.clipped(_trace(whole), _MAX_ENCRYPTED_TRACEBACK, keep_end=True)
        sealed = self._runtime.keys.encrypt_error(self._group.topic.name, headers, error, trace)
        return _brief(headers) | {wire.ENCRYPTED_ERROR: sealed}

    async def dead_letter(self, job: Job, headers: dict[str, str]) -> Callable[[], DeadLetter]:
        """Store a copy in the dead letters. While the broker refuses, the message stays held."""
        keys, topic, full = self._runtime.keys, self._group.topic.name, _routed(job, headers)
        # Another producer's message can be too near the broker's limit to take all of that.
        brief, entry, key = _brief(full), full[wire.ENTRY], full.get(wire.KEY)
        # A tick that has waited runs as the latest.
        body = job.attempt.body if wire.TICK in full else job.delivery.body
        try:
            while True:
                uncut = [Envelope(body, h, entry, key) for h in (full, brief, job.delivery.headers)]
                for copy in self._ever_smaller(uncut):
                    if (refusal := await self._send(SideQueue(self._group), copy)) is None:
                        body = job.attempt.body if job.attempt.from_blob else copy.body
                        stored = Delivery(body, copy.headers, broker_id=entry)
                        return partial(read_entry, stored, topic, self._group.name, keys)
                self.fault.report(UnibusError(f"Message {job.attempt.id!r} is held. {refusal}"))
                await asyncio.sleep(_AFTER_REFUSAL)
        finally:
            self.fault.drop()

    def _ever_smaller(self, whole: list[Envelope]) -> Iterator[Envelope]:
        """The copies to try, each after the broker has refused the one before."""
        yield from whole
        connection, (_, brief, original) = self._runtime.connection, whole
        # The refusal of one that unibus could have published is a fault that someone can mend.
        limit = connection.max_message_bytes()
        if connection.transport.measure(original) <= limit - wire.METADATA_ROOM // 2:
            return
        size, error = len(brief.body), brief.headers[wire.ERROR]
        note = f"{error} (Truncated: with {size:,} bytes it was too large to keep whole.)"
        headers = brief.headers | {wire.TRUNCATED: str(size), wire.ERROR: note}
        cuts = iter((2048, 32_768))  # No broker tells its limit, and each try can be an upload.
        while size:
            size = max(size - next(cuts, size), size * 4 // 5)
            yield replace(brief, body=brief.body[:size], headers=headers)
        # Its headers alone are too large.
        ours = (wire.ID, wire.ENTRY, wire.ATTEMPT, wire.FAILED_AT, wire.ERROR, wire.TRUNCATED)
        headers = {name: headers[name] for name in (*ours, wire.HOLDS) if name in headers}
        yield Envelope(brief.body[: wire.MAX_HEADER_BYTES], headers, brief.token)

    async def reply(self, attempt: Attempt, reply: Reply) -> None:
        """Tries once. The caller then times out, since running it again could repeat effects."""

        async def send(payload: Any, error: str | None) -> None:
            headers = {}
            if error is not None:
                error = wire.clipped(error, _MAX_ERROR)
                said = withheld_text(error) if topic.encrypted else error
                headers[wire.REPLY_ERROR] = said
                log.error("Request %r failed. %s", attempt.id, printable(said), extra=fields)
            item = Outgoing(payload, id=reply.token, headers=headers, route=asker)
            envelope = to_envelope(topic, runtime.settings.source, item, runtime.clock)
            envelope.to = asker
            if topic.encrypted:
                runtime.keys.encrypt(topic.name, envelope)
                if error is not None:
                    sealed = runtime.keys.encrypt_error(topic.name, envelope.headers, error, "")
                    envelope.headers[wire.ENCRYPTED_ERROR] = sealed
            await runtime.publisher.publish(topic, [envelope], as_is=True)

        runtime, fields = self._runtime, attempt.log_fields()
        topic = self._replies[attempt.confidential]
        asker = found[0] if (found := _ASKER.match(reply.token)) else None
        try:
            try:
                await send(reply.result, reply.error)
            except InvalidMessage as error:
                await send(b"", describe_error(error))
        except UnibusError as error:
            log.error("Cannot reply to %r. %s", attempt.id, printable(str(error)), extra=fields)

    async def _send(self, destination: Destination, envelope: Envelope) -> PublishError | None:
        """Returns the error only if sending this envelope again cannot help."""
        backoff = Backoff()
        try:
            while True:
                (error,) = await self._runtime.publisher.send(destination, [envelope])
                if error is None:
                    self.fault.clear()
                if error is None or isinstance(error.__cause__, REFUSED):
                    return error
                self.fault.report(error)
                await backoff.wait()
        except asyncio.CancelledError:
            self.fault.drop()  # If the fault lasts, the next copy reports it again.
            raise


def _trace(dead: Dead) -> str:
    return traceback_of(dead.cause) if dead.cause else dead.error


def _brief(headers: dict[str, str]) -> dict[str, str]:
    kept = {name: value for name, value in headers.items() if name != wire.ENCRYPTED_ERROR}
    return kept | {wire.ERROR: wire.clipped(headers[wire.ERROR], 200), wire.TRACEBACK: ""}


def _routed(job: Job, headers: dict[str, str]) -> dict[str, str]:
    return headers if job.session.origin is None else headers | {wire.ORIGIN: job.session.origin}
