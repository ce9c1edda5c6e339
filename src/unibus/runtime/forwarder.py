"""Copies of a message: parked for later, or put in the dead letters."""

from __future__ import annotations

import asyncio
import traceback

from unibus import wire
from unibus.driver import Clock, Destination, Envelope, GroupSpec, Shelf
from unibus.middleware.outcome import Dead, Park
from unibus.runtime.job import Job
from unibus.runtime.publisher import Publisher
from unibus.runtime.sealing import reseal
from unibus.runtime.trouble import Backoff, Trouble, log
from unibus.values import describe_error, printable

_MAX_ERROR = 2048
_MAX_TRACEBACK = 6144
_MAX_LOGGED = 500


class Forwarder:
    """Each method returns only once the broker has confirmed, however long that takes."""

    def __init__(self, publisher: Publisher, group: GroupSpec, clock: Clock, label: str) -> None:
        self._publisher = publisher
        self._group = group
        self._clock = clock
        self._label = label
        self.trouble = Trouble(f"Storing retries and dead letters for {label}")

    async def park(self, job: Job, until: float | None, attempt: int) -> None:
        """Store a copy for this group, due at `until`."""
        headers = self._headers(job)
        headers[wire.ATTEMPT] = str(attempt)
        if until is not None:
            headers[wire.NOT_BEFORE] = wire.format_time(until + 1e-6)
        copy = reseal(job.delivery.body, headers)
        copy.not_before = until
        await self.send(self._group, copy)

    async def bury(self, job: Job, dead: Dead) -> None:
        """Store a copy in the dead letters."""
        entry = wire.new_id()
        trace = "".join(traceback.format_exception(dead.cause)) if dead.cause else dead.error
        headers = self._headers(job) | {
            wire.ATTEMPT: str(job.attempt),
            wire.ENTRY: entry,
            wire.FAILED_AT: wire.format_time(self._clock.now()),
            wire.ERROR: wire.clipped(dead.error, _MAX_ERROR),
            wire.TRACEBACK: wire.clipped(trace, _MAX_TRACEBACK, keep_end=True),
        }
        # Another producer's message can be too near the broker's limit to take all of that.
        brief = {**headers, wire.ERROR: wire.clipped(dead.error, 200), wire.TRACEBACK: ""}
        body, key = job.delivery.body, headers.get(wire.KEY)
        await self.send(
            Shelf(self._group),
            Envelope(body, headers, entry, key),
            Envelope(body, brief, entry, key),
        )

    async def send(self, destination: Destination, *versions: Envelope) -> None:
        """Store one of the versions, trying them in turn."""
        backoff = Backoff()
        try:
            while True:
                for envelope in versions:
                    (error,) = await self._publisher.send(destination, [envelope])
                    if error is None:
                        self.trouble.clear()
                        return
                self.trouble.report(error or RuntimeError())
                await backoff.wait()
        except asyncio.CancelledError:
            self.trouble.error = None  # If the fault lasts, the next copy reports it again.
            raise

    def log_retry(self, job: Job, park: Park) -> None:
        if park.cause is not None:
            log.warning(
                "%s: attempt %d of message %r failed; retrying in %.1f s. %s",
                *(self._label, job.attempt, job.id, max(0.0, park.until - self._clock.now())),
                printable(describe_error(park.cause)[:_MAX_LOGGED]),
                extra=job.log_fields(),
            )

    def log_death(self, job: Job, dead: Dead) -> None:
        fate = "is dead-lettered" if job.owner.subscription.keeps_failures else "is dropped"
        log.error(
            "%s: message %r %s on attempt %d. %s",
            *(self._label, job.id, fate),
            *(job.attempt, printable(dead.error[:_MAX_LOGGED])),
            extra=job.log_fields(),
        )

    def _headers(self, job: Job) -> dict[str, str]:
        # Another producer's message gets an id here, so that all its copies share one.
        return {**wire.for_copy(job.delivery.headers), wire.ID: job.id, **(job.trace or {})}
