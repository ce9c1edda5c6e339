"""Fetch, decrypt, decode and validate a body. What fails is dead, since a retry cannot help."""

import inspect
from collections.abc import Awaitable
from dataclasses import replace
from typing import Any

from unibus._api.topic import Topic
from unibus._codec import Decoder, explain, wire
from unibus._codec.cipher import Forged, UnknownKey
from unibus._engine.runtime import Runtime
from unibus._engine.steps.attempt import Attempt, Dead, Outcome, Skip, Step, Wait
from unibus._stores.blobs import Blobs
from unibus._util.text import withheld, withheld_text
from unibus.errors import CodecUnavailable, ConfigError, NotFound, UnibusError

_FOR_KEY = Wait(
    "key", warning="Messages wait, and spend no attempt, for a key that encryption_keys lacks."
)
_FORGED = Dead("invalid", "Forged: the message has been altered, or was encrypted for another.")
_CLEAR = Dead(
    "invalid",
    "NotEncrypted: the topic is encrypted, and the message is not. If you trust it, redrive it "
    'with the keys. To accept all such messages, use encrypted="migrating".',
)


async def decided(outcome: Outcome) -> Outcome:
    return outcome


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

    def refusal(attempt: Attempt) -> Outcome:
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
        return None

    def step(attempt: Attempt) -> Awaitable[Outcome]:
        """Not a coroutine, since each that lives through a call adds to the collector's work."""
        if (outcome := refusal(attempt)) is not None:
            return decided(outcome)
        try:
            attempt.payload = decoder(attempt.body, attempt.headers)
        except Exception as error:
            return decided(_undecoded(attempt, error))
        return inner(attempt)

    async def awaiting(attempt: Attempt) -> Outcome:
        try:
            if (outcome := refusal(attempt)) is None:
                attempt.payload = await decoder(attempt.body, attempt.headers)
        except Exception as error:
            outcome = _undecoded(attempt, error)
        return outcome or await inner(attempt)

    return awaiting if inspect.iscoroutinefunction(decoder) else step


def _undecoded(attempt: Attempt, error: Exception) -> Outcome:
    if not isinstance(error, CodecUnavailable):
        return Dead("invalid", explain(error))
    why = "" if attempt.confidential else explain(error)[:500]
    warning = f"Messages wait, and spend no attempt, until the codec works. {why}"
    return Wait("codec", warning=warning)


def _unsupported(features: str) -> str:
    if wire.FEATURE_BLOB in features.split():
        return "Unsupported: the body is in a blob store. Set blob_store, then redrive it."
    return (
        f"Unsupported: the message needs {features!r}, which this version of unibus does not "
        "have. Upgrade the worker, then redrive it."
    )


def decrypt(runtime: Runtime, topic: Topic[Any], inner: Step) -> Step:
    keys, observes = runtime.keys, runtime.observes
    if topic.encrypted and not keys:
        raise ConfigError(f'Topic "{topic.name}" is encrypted, so workers need encryption_keys.')

    async def step(attempt: Attempt) -> Outcome:
        headers = attempt.headers
        if not wire.requires(headers, wire.FEATURE_ENCRYPTION):
            if topic.encrypted is True:
                return _CLEAR
            attempt.confidential = bool(topic.encrypted)
        elif not wire.requires(headers, wire.FEATURE_BLOB):
            try:
                attempt.body = keys.decrypt(topic.name, headers, attempt.body)
                attempt.confidential = True
            except (UnknownKey, Forged) as error:
                if not observes:
                    # Decoding has it wait for the key, as it does in a worker with no keys at all.
                    return _FORGED if isinstance(error, Forged) else await inner(attempt)
            attempt.headers = wire.without(headers, wire.FEATURE_ENCRYPTION)
        return await inner(attempt)

    return step


def conceal(inner: Step) -> Step:
    """Keep an exception's text out of logs, spans and the broker: it can quote the payload."""

    async def step(attempt: Attempt) -> Outcome:
        outcome = await inner(attempt)
        if attempt.confidential and isinstance(outcome, Wait | Dead):
            cause = None if outcome.cause is None else withheld(outcome.cause)
            if isinstance(outcome, Wait):
                return replace(outcome, cause=cause)
            return replace(outcome, error=withheld_text(outcome.error), cause=cause, whole=outcome)
        return outcome

    return step
