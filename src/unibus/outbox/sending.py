"""Sending one batch of rows, so that none passes an earlier one of its key."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

from unibus import NotFound, PublishManyError, UnibusError
from unibus._codec import wire
from unibus._engine.publish.envelopes import copy_envelope
from unibus._engine.publish.publisher import Publisher
from unibus.driver.tasks import gather_or_cancel
from unibus.errors import REFUSED, UNSENDABLE, InvalidMessage
from unibus.outbox.tables import Row


def is_refusal(error: UnibusError) -> bool:
    """Whether this message was turned down, as opposed to the broker being absent or busy."""
    return isinstance(error, UNSENDABLE) or isinstance(error.__cause__, (*REFUSED, NotFound))


def _kind(row: Row) -> tuple[object, ...]:
    # Within a header's value, JSON would have escaped the quotes.
    names = wire.PRIORITY, wire.SLOT, wire.CANCELS
    return row.definition, *(f',"{name}":' in row.headers for name in names)


class BatchResult:
    """Afterwards a row is in `confirmed`, in `failures`, or behind a failure of its key."""

    def __init__(self, publisher: Publisher) -> None:
        self._publisher = publisher
        self._failures: dict[str | int, tuple[Row, UnibusError]] = {}
        self.confirmed: list[Row] = []

    @property
    def failures(self) -> list[tuple[Row, UnibusError]]:
        """Only the first of each key, since a failing row is tried again with no look ahead."""
        return list(self._failures.values())

    async def send(self, rows: Sequence[Row]) -> None:
        topics = defaultdict(list)
        for row in rows:
            topics[row.topic].append(row)
        await gather_or_cancel(map(self._send_topic, topics.values()))

    async def _send_topic(self, rows: list[Row]) -> None:
        # Rows travel together only if what refuses them all is true of each.
        for _, run in itertools.groupby(rows, _kind):
            remaining = list(run)
            while remaining := [row for row in remaining if self._may_go(row)]:
                if await self._try(remaining):
                    break

    async def _try(self, rows: list[Row]) -> bool:
        """Send rows. False if an invalid one kept all of them from going."""
        envelopes = []
        for row in rows:
            try:
                envelopes.append(copy_envelope(row.body, row.wire_headers()))
            except InvalidMessage as error:
                self._fail(row, error)
        if len(envelopes) < len(rows):
            return False
        errors: Sequence[UnibusError | None] = [None] * len(rows)
        try:
            if wire.CANCELS in envelopes[0].headers:
                await self._publisher.cancel(rows[0].reference(), envelopes)
            else:
                await self._publisher.publish(rows[0].reference(), envelopes, many=True)
        except PublishManyError as many:
            errors = many.errors
        except UnibusError as error:
            errors = [error] * len(rows)
        any_invalid = any(isinstance(error, InvalidMessage) for error in errors)
        for row, outcome in zip(rows, errors, strict=True):
            if outcome is None:
                self.confirmed.append(row)
            elif isinstance(outcome, InvalidMessage) or not any_invalid:
                self._fail(row, outcome)
        return not any_invalid

    def _may_go(self, row: Row) -> bool:
        failure = self._failures.get(row.lane or row.seq)
        return failure is None or row.seq < failure[0].seq

    def _fail(self, row: Row, error: UnibusError) -> None:
        if self._may_go(row):
            self._failures[row.lane or row.seq] = row, error
