"""Decode and validate a body. What fails is dead-lettered, since a retry cannot help."""

from __future__ import annotations

from collections.abc import Awaitable

from unibus import wire
from unibus.codec import Decoder, explain
from unibus.driver import Clock
from unibus.middleware.outcome import Dead, Outcome, Step
from unibus.runtime.job import Job
from unibus.runtime.trouble import log


def validating(decode: Decoder, max_body_bytes: int, clock: Clock, inner: Step) -> Step:
    # Not a coroutine: it never waits, and one more would cost every message.
    def step(job: Job) -> Awaitable[Outcome]:
        headers = job.headers
        if wire.EXPIRES in headers and _expired(headers[wire.EXPIRES], clock):
            job.dropped = "expired"
            log.info("Message %r has expired, and is not handled.", job.id, extra=job.log_fields())
            return _decided(None)
        if wire.REQUIRES in headers:
            return _invalid(_unsupported(headers[wire.REQUIRES]))
        if (size := len(job.delivery.body)) > max_body_bytes:
            return _invalid(
                f"MessageTooLarge: the body has {size} bytes, and the setting max_body_bytes "
                f"allows {max_body_bytes}."
            )
        try:
            job.payload = decode(job.body, headers.get(wire.CONTENT_TYPE))
        except Exception as error:
            return _invalid(explain(error))
        return inner(job)

    return step


def _invalid(error: str) -> Awaitable[Outcome]:
    return _decided(Dead("invalid", error))


async def _decided(outcome: Outcome) -> Outcome:
    return outcome


def _expired(text: str, clock: Clock) -> bool:
    expires = wire.parse_time(text)
    return expires is not None and expires.timestamp() < clock.now()


def _unsupported(features: str) -> str:
    if features == wire.FEATURE_BLOB:
        return "Unsupported: the body is in a blob store. Set blob_store, then redrive it."
    return (
        f"Unsupported: the message needs {features!r}, which this version of unibus does not "
        "have. Upgrade the worker, then redrive it."
    )
