"""Decode and validate a body. What fails is dead-lettered, since a retry cannot help."""

from __future__ import annotations

import inspect

from unibus._codec import Decoder, explain, wire
from unibus._engine.services import Services
from unibus._engine.steps.attempt import Attempt, Dead, Outcome, Park, Skip, Step
from unibus.driver import Clock
from unibus.errors import CodecUnavailable

_SHORTEST_WAIT, _LONGEST_WAIT = 0.5, 30.0


def validate(decode: Decoder, services: Services, label: str, inner: Step) -> Step:
    max_body_bytes, clock = services.settings.max_body_bytes, services.clock
    is_async, outage = inspect.iscoroutinefunction(decode), _Outage(services, label)

    async def step(attempt: Attempt) -> Outcome:
        headers = attempt.headers
        if wire.EXPIRES in headers and _expired(headers[wire.EXPIRES], clock):
            return Skip("expired")
        if wire.REQUIRES in headers:
            return Dead("invalid", _unsupported(headers[wire.REQUIRES]))
        if (size := len(attempt.body)) > max_body_bytes and not attempt.from_blob:
            return Dead(
                "invalid",
                f"MessageTooLarge: the body has {size} bytes, and the setting max_body_bytes "
                f"allows {max_body_bytes}.",
            )
        try:
            payload = decode(attempt.body, headers)
            attempt.payload = await payload if is_async else payload
        except CodecUnavailable as error:
            return outage.postpone(attempt, error)
        except Exception as error:
            outage.passed(attempt)
            return Dead("invalid", explain(error))
        if outage.latest is not None:
            outage.passed(attempt)
        return await inner(attempt)

    return step


class _Outage:
    """A codec's temporary failure. Messages wait the longer, the longer it has lasted."""

    def __init__(self, services: Services, label: str) -> None:
        self._services = services
        self._label = label
        self._began = self._until = 0.0
        self.latest: str | None = None
        """The id of the message that failed last. Others may pass, on a schema that is cached."""

    def postpone(self, attempt: Attempt, error: CodecUnavailable) -> Park:
        now = self._services.clock.now()
        if self.latest is None or now > self._until:
            self._began = now
        wait = min(max(_SHORTEST_WAIT, (now - self._began) / 2), _LONGEST_WAIT)
        # Another worker may get the message next, so the warning has to end by itself as well.
        stands = wait + _LONGEST_WAIT
        self.latest, self._until = attempt.id, now + stands
        text = f"Messages wait, and spend no attempt, until the codec works. {explain(error)[:500]}"
        self._services.warnings.show(self._label, "codec", text, stands)
        return Park(now + wait, attempt.number)

    def passed(self, attempt: Attempt) -> None:
        if attempt.id == self.latest:
            self.latest = None
            self._services.warnings.hide(self._label, "codec")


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
