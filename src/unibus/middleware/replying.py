"""Send a responder's result, or its failure, back to whoever asked."""

from __future__ import annotations

from typing import Any

from unibus import wire
from unibus.errors import InvalidMessage, UnibusError
from unibus.message import Outgoing
from unibus.middleware.outcome import Dead, Outcome, Step
from unibus.runtime.job import Job
from unibus.runtime.publisher import Publisher
from unibus.runtime.trouble import log
from unibus.topic import Topic
from unibus.values import describe_error, printable

REPLY_ERROR = "error"
"""The header of a reply that reports a failure. A reply's id is its request's token."""


def replying(publisher: Publisher, replies: Topic[Any], inner: Step) -> Step:
    async def send(job: Job, token: str, payload: Any, error: str | None = None) -> None:
        headers = {}
        if error is not None:
            headers[REPLY_ERROR] = error = wire.clipped(error, 2048)
            log.error("Request %r failed. %s", job.id, printable(error), extra=job.log_fields())
        await publisher.publish(replies, replies, Outgoing(payload, id=token, headers=headers))

    async def step(job: Job) -> Outcome:
        outcome = await inner(job)
        token = job.headers.get(wire.REQUEST)
        # Nobody waits for a message that was merely published, so it fails like any other.
        if token is None or job.dropped or not (outcome is None or isinstance(outcome, Dead)):
            return outcome
        try:
            try:
                await (
                    send(job, token, b"", outcome.error)
                    if outcome
                    else send(job, token, job.result)
                )
            except InvalidMessage as error:
                await send(job, token, b"", describe_error(error))
        except UnibusError as error:
            # The caller times out. Running the request again could repeat its effects.
            log.error(
                "Cannot reply to %r. %s", job.id, printable(str(error)), extra=job.log_fields()
            )
        return None

    return step
