"""Which brokers a batch goes to, and what their answers add up to."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

from unibus._codec import wire
from unibus._engine.multi.member import Member, ask, named
from unibus.driver import Destination, Envelope, SideQueue, TopicSpec, UnibusError, topic_of
from unibus.errors import NOT_STORED, REFUSED, Busy, NotFound, PublishRefused, PublishUnknown
from unibus.settings import Settings

CLOCK_SKEW = 1.0
"""Seconds by which the clocks of two hosts may differ without harm to the order."""

_FINAL = (PublishRefused, PublishUnknown)

Envelopes: TypeAlias = Sequence[Envelope]
Results: TypeAlias = list[UnibusError | None]


def cutover_time(settings: Settings) -> float:
    """From when the first URL is published to, in seconds since the epoch."""
    if settings.cutover is None:
        return -math.inf
    return math.inf if settings.cutover == "pending" else settings.cutover.timestamp()


class Sender:
    def __init__(self, members: Sequence[Member], settings: Settings) -> None:
        self._members = members
        self._policy = settings.publish_policy
        self._cutover = cutover_time(settings)
        self._clock = members[0].backend.config.clock
        self._rotation = 0
        # So that a silent broker leaves the others time within a publish's deadline.
        self.patience = settings.publish_timeout / (len(members) + 1)

    def targets(self) -> Sequence[Member]:
        """The members that are published to at this moment."""
        return self._members if self._clock.now() >= self._cutover else self._members[1:]

    async def send(self, destination: Destination, batch: Envelopes) -> Results:
        ordered = topic_of(destination).ordered and not isinstance(destination, SideQueue)
        if ordered and 0 < self._cutover - self._clock.now() <= CLOCK_SKEW:
            # Another host may have switched already, and this batch may follow one of its own.
            await self._clock.sleep_until(self._cutover)
        targets = self.targets()
        if not isinstance(destination, TopicSpec):
            standby = [member for member in self._members if member not in targets]
            members = targets[:1] if ordered else [*targets, *standby]
            return await self._copies(members, destination, batch)
        if self._policy == "first":
            return await self._in_turn(targets[:1], destination, batch)
        if self._policy == "mirror":
            return await self._mirror(targets, destination, batch)
        if self._policy == "spread":
            self._rotation += 1
            best = [m for m in targets if m.well and not m.just_returned] or targets
            chosen = best[self._rotation % len(best)]
            targets = [chosen, *(member for member in targets if member is not chosen)]
        ranked = sorted(targets, key=lambda member: (not member.well, member.just_returned))
        return await self._in_turn(ranked, destination, batch)

    async def _copies(
        self, members: Sequence[Member], destination: Destination, batch: Envelopes
    ) -> Results:
        """Store retries, dead letters and redrives once each, on any broker that will have them.

        They follow the publishes, so that an old broker drains. Where every broker is published
        to, they stay where their message was, so that each mirror is complete in itself.
        """
        stay = self._policy in ("mirror", "spread")
        by_origin: dict[str | None, list[tuple[int, Envelope]]] = {}
        for index, envelope in enumerate(batch):
            headers = dict(envelope.headers)
            origin = headers.pop(wire.ORIGIN, None)
            copy = dataclasses.replace(envelope, headers=headers)
            by_origin.setdefault(origin if stay else None, []).append((index, copy))
        results: Results = [None] * len(batch)
        for origin, part in by_origin.items():
            ranked = sorted(members, key=lambda m: (not m.well, m.label != origin))
            answers = await self._in_turn(ranked, destination, [copy for _, copy in part])
            for (index, _), answer in zip(part, answers, strict=True):
                results[index] = answer
        return results

    async def _in_turn(
        self, members: Sequence[Member], destination: Destination, batch: Envelopes
    ) -> Results:
        """Offer each envelope to one member after another, until one has given a final answer."""
        members = [member for member in members if member.up.is_set()] or members[:1]
        failures: list[list[UnibusError]] = [[] for _ in batch]
        left = list(range(len(batch)))
        for member in members:
            timeout = None if member is members[-1] else self.patience
            answers = await self._send(member, destination, [batch[i] for i in left], timeout)
            for index, answer in zip(left, answers, strict=True):
                failures[index] = [] if answer is None else [*failures[index], answer]
            left = [i for i in left if failures[i] and not isinstance(failures[i][-1], _FINAL)]
            if not left:
                break
        return [_verdict(errors) if errors else None for errors in failures]

    async def _mirror(
        self, members: Sequence[Member], destination: Destination, batch: Envelopes
    ) -> Results:
        """Confirmed: every member that is well has answered or timed out, and one has stored it."""
        members = [member for member in members if member.well] or members
        send = functools.partial(self._send, destination=destination, batch=batch, timeout=None)
        answers = await ask(members, send, self.patience, enough=lambda results: not any(results))
        rows: list[Results] = []
        for member, answer in zip(members, answers, strict=True):
            if isinstance(answer, UnibusError):
                if member.up.is_set():
                    member.failed_to_send(answer)
                else:
                    answer = Busy(member.why_down())
            rows.append([answer] * len(batch) if isinstance(answer, UnibusError) else answer)
        columns = [[error for error in column if error] for column in zip(*rows, strict=True)]
        return [_verdict(errors) if len(errors) == len(members) else None for errors in columns]

    async def _send(
        self, member: Member, destination: Destination, batch: Envelopes, timeout: float | None
    ) -> Results:
        if not member.up.is_set():
            return [Busy(member.why_down())] * len(batch)
        topic, sent = topic_of(destination).name, False

        async def send() -> Sequence[UnibusError | None]:
            nonlocal sent
            await member.prepare(topic)
            sent = True
            return await member.transport.send(destination, batch)

        try:
            answers = await member.once(send, timeout)
        except UnibusError as error:
            failure = error if sent or isinstance(error, NOT_STORED) else Busy(str(error))
            answers = [failure] * len(batch)
        results = [answer and named(member, member.translate(answer)) for answer in answers]
        if (first := next(filter(None, results), None)) is None:
            member.sending.clear()
        elif any(isinstance(result, NotFound) for result in results):
            member.topology.forget(topic)
        elif not isinstance(first, _FINAL):
            member.failed_to_send(first)
        elif self._policy == "mirror":
            # The publisher will not hear of it if another member has stored the message.
            member.sending.report(first)
        return results


def _verdict(errors: Sequence[UnibusError]) -> UnibusError:
    """One result for an envelope that no member confirmed. A doubt outweighs any refusal."""
    doubts = [error for error in errors if not isinstance(error, NOT_STORED)]
    hopeful = [error for error in errors if not isinstance(error, REFUSED)]
    final = [error for error in doubts if isinstance(error, PublishUnknown)]
    return (final or doubts or hopeful or errors)[0]
