"""Decode and validate a body. What fails is dead-lettered, since a retry cannot help."""

from __future__ import annotations

from unibus import wire
from unibus.codec import Decoder, explain
from unibus.middleware.outcome import Dead, Outcome, Step
from unibus.runtime.job import Job


def validating(decode: Decoder, max_body_bytes: int, inner: Step) -> Step:
    async def step(job: Job) -> Outcome:
        headers = job.headers
        if wire.REQUIRES in headers:
            return Dead(
                "invalid",
                f"Unsupported: the message needs {headers[wire.REQUIRES]!r}, which this version "
                "of unibus does not have. Upgrade the worker, then redrive it.",
            )
        if len(job.body) > max_body_bytes:
            return Dead(
                "invalid",
                f"MessageTooLarge: the body has {len(job.body)} bytes, and the setting "
                f"max_body_bytes allows {max_body_bytes}.",
            )
        try:
            job.payload = decode(job.body, headers.get(wire.CONTENT_TYPE))
        except Exception as error:
            return Dead("invalid", explain(error))
        return await inner(job)

    return step
