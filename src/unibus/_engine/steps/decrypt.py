"""Decrypt a body, and keep what is said about it out of logs, spans and the broker."""

from dataclasses import replace
from typing import Any

from unibus._api.topic import Topic
from unibus._codec import wire
from unibus._codec.cipher import Forged, UnknownKey
from unibus._engine.runtime import Runtime
from unibus._engine.steps.attempt import Attempt, Dead, Outcome, Step, Wait
from unibus._util.text import withheld, withheld_text
from unibus.errors import ConfigError

_FORGED = Dead("invalid", "Forged: the message has been altered, or was encrypted for another.")
_CLEAR = Dead(
    "invalid",
    "NotEncrypted: the topic is encrypted, and the message is not. If you trust it, redrive it "
    'with the keys. To accept all such messages, use encrypted="migrating".',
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
    """An exception's text can quote the payload, as a database's errors do."""

    async def step(attempt: Attempt) -> Outcome:
        outcome = await inner(attempt)
        if attempt.confidential and isinstance(outcome, Wait | Dead):
            cause = None if outcome.cause is None else withheld(outcome.cause)
            if isinstance(outcome, Wait):
                return replace(outcome, cause=cause)
            return replace(outcome, error=withheld_text(outcome.error), cause=cause, whole=outcome)
        return outcome

    return step
