"""Fetch, decode and validate a body. What fails is dead-lettered, since a retry cannot help."""

import inspect

from unibus._codec import Decoder, explain, wire
from unibus._engine.runtime import Runtime
from unibus._engine.steps.attempt import Attempt, Dead, Outcome, Skip, Step, Wait
from unibus._stores.blobs import Blobs
from unibus.errors import CodecUnavailable, NotFound, UnibusError

_FOR_KEY = Wait(
    "key", warning="Messages wait, and spend no attempt, for a key that encryption_keys lacks."
)


def load_blob(blobs: Blobs, inner: Step) -> Step:
    async def step(attempt: Attempt) -> Outcome:
        if wire.requires(attempt.headers, wire.FEATURE_BLOB):
            try:
                attempt.body = await blobs.fetch(attempt.headers)
            except NotFound as error:
                return Dead("invalid", f"MissingBody: {error}")
            except UnibusError:
                return Wait("blob")
            attempt.headers = wire.without(attempt.headers, wire.FEATURE_BLOB)
            attempt.from_blob = True
        return await inner(attempt)

    return step


def decode(decoder: Decoder, runtime: Runtime, inner: Step) -> Step:
    max_body_bytes, clock = runtime.settings.max_body_bytes, runtime.clock
    is_async = inspect.iscoroutinefunction(decoder)

    async def step(attempt: Attempt) -> Outcome:
        headers = attempt.headers
        expires = wire.EXPIRES in headers and wire.parse_time(headers[wire.EXPIRES])
        if expires and expires.timestamp() < clock.now():
            return Skip("expired")
        if wire.REQUIRES in headers:
            if headers[wire.REQUIRES] == wire.FEATURE_ENCRYPTION:
                return _FOR_KEY
            return Dead("invalid", _unsupported(headers[wire.REQUIRES]))
        if wire.UNREADABLE in headers:
            return Dead("invalid", f"Unreadable: {headers[wire.UNREADABLE]}")
        if wire.TRUNCATED in headers:
            return Dead("invalid", "Truncated: only a part of it was kept. Mend it, or purge it.")
        if (size := len(attempt.body)) > max_body_bytes and not attempt.from_blob:
            return Dead(
                "invalid",
                f"MessageTooLarge: the body has {size} bytes, and the setting max_body_bytes "
                f"allows {max_body_bytes}.",
            )
        try:
            payload = decoder(attempt.body, headers)
            attempt.payload = await payload if is_async else payload
        except CodecUnavailable as error:
            text = "Messages wait, and spend no attempt, until the codec works."
            why = "" if attempt.confidential else explain(error)[:500]
            return Wait("codec", warning=f"{text} {why}")
        except Exception as error:
            return Dead("invalid", explain(error))
        return await inner(attempt)

    return step


def _unsupported(features: str) -> str:
    if wire.FEATURE_BLOB in features.split():
        return "Unsupported: the body is in a blob store. Set blob_store, then redrive it."
    return (
        f"Unsupported: the message needs {features!r}, which this version of unibus does not "
        "have. Upgrade the worker, then redrive it."
    )
