"""Telling what became of a message: in the log, metrics, warnings and `Middleware.dead_letter`."""

import asyncio
import contextvars
import inspect
import logging
import math
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from unibus._api.dead_letter import DeadLetter
from unibus._api.middleware import Middleware, overriding
from unibus._api.subscription import Subscription
from unibus._codec import wire
from unibus._engine.conditions import RECENT
from unibus._engine.runtime import Runtime
from unibus._engine.steps.attempt import LONGEST_DELAY, Attempt, Dead, Skip, Wait
from unibus._util.logs import log
from unibus._util.text import describe_error, printable, withheld
from unibus.driver import Tasks

_MAX_LOGGED = 500
_MANY_DEAD = 10
_HOOK_TIMEOUT = 30.0
_CANCELLED_BECAUSE = {
    "lost": "the broker took the message back, as after a rebalance or a cut connection",
    "stopped": "the worker is stopping, and its grace has run out",
}


class Reporter:
    """Speaks for one subscription."""

    def __init__(self, runtime: Runtime, subscription: Subscription) -> None:
        self.hooks = Tasks()
        self._middleware = overriding(subscription.middleware, "dead_letter")
        self._runtime = runtime
        self._names = subscription.topic_name, subscription.group
        self._fate = "is dead-lettered" if subscription.keeps_failures else "is dropped"
        self._label = subscription.label
        self._verbose = False
        """DEBUG is on. Successes look here, since asking the logger each time is slow."""
        self._deaths: Counter[type[BaseException]] = Counter()
        self._counting_since = -math.inf
        self._traced: set[object] = set()
        self._traced_since = -math.inf
        self._cancelled: dict[str, list[Attempt]] = {}
        self._waiting: dict[str, str] = {}
        """For each reason with a warning, the id of the latest message to wait for it."""
        self._hinted = bool(subscription.breaker) or not subscription.keeps_failures

    def check_level(self) -> None:
        self._verbose = log.isEnabledFor(logging.DEBUG)

    def debug(self, attempt: Attempt, outcome: str) -> None:
        """One line for each outcome, so that a search of the log by key or id finds them all."""
        if log.isEnabledFor(logging.DEBUG):
            log.debug(
                "%s: message %r with key %r, attempt %d, %s.",
                *(self._label, attempt.id, attempt.headers.get(wire.KEY), attempt.number, outcome),
                extra=self._fields(attempt),
            )

    def handled(self, attempt: Attempt) -> None:
        if self._waiting:
            self._stops_waiting(attempt)
        if self._verbose:
            self.debug(attempt, "is handled")

    def waits(self, attempt: Attempt, wait: Wait) -> None:
        delay = wait.delay or 0.0
        if wait.warning is not None:
            # Another worker may get the message next, so the warning has to end by itself as well.
            self._waiting[wait.reason], stands = attempt.id, 2 * LONGEST_DELAY
            self._runtime.conditions.show(self._label, wait.reason, wait.warning, stands)
        self.debug(attempt, f"{'has failed and ' * (wait.cause is not None)}waits {delay:.1f} s")
        if wait.cause is not None and wait.reason == "retry":
            log.warning(
                "%s: attempt %d of message %r failed; retrying in %.1f s. %s",
                *(self._label, attempt.number, attempt.id, delay),
                printable(describe_error(wait.cause)[:_MAX_LOGGED]),
                exc_info=self._if_new("retry", wait.cause),
                extra=self._fields(attempt),
            )

    def _stops_waiting(self, attempt: Attempt) -> None:
        for reason in [reason for reason, id in self._waiting.items() if id == attempt.id]:
            del self._waiting[reason]
            self._runtime.conditions.hide(self._label, reason)

    def died(self, attempt: Attempt, dead: Dead) -> None:
        """Call it once the broker has confirmed the dead letter."""
        self._stops_waiting(attempt)
        fate = self._fate
        log.error(
            "%s: message %r %s on attempt %d. %s",
            *(self._label, attempt.id, fate, attempt.number, printable(dead.error[:_MAX_LOGGED])),
            exc_info=self._if_new("dead", dead.cause),
            extra=self._fields(attempt),
        )
        headers = {**attempt.headers, **(attempt.trace or {}), wire.ID: attempt.id}
        self._runtime.telemetry.died(*self._names, headers, dead.reason, attempt.number)
        self.debug(attempt, f"{fate}: {dead.reason}")
        if dead.reason == "exhausted" and dead.cause is not None and not self._hinted:
            self._hint_at_breaker(type(dead.cause))

    def call_hooks(self, entry: Callable[[], DeadLetter], confidential: bool) -> None:
        """Each call has a task, so a slow one holds up neither an acknowledgement nor a key."""
        for middleware in self._middleware:
            hook = self._hook(middleware, entry(), confidential)
            self.hooks.spawn(hook, contextvars.copy_context())

    async def _hook(self, middleware: Middleware, entry: DeadLetter, confidential: bool) -> None:
        try:
            async with asyncio.timeout(_HOOK_TIMEOUT):
                if inspect.isawaitable(result := middleware.dead_letter(entry)):
                    await result
        except (Exception, SystemExit, asyncio.CancelledError) as raised:
            error = withheld(raised) if confidential else raised
            text = (
                f"{type(middleware).__name__}.dead_letter did not finish for message "
                f"{entry.id!r}, which is stored all the same. {describe_error(error)[:_MAX_LOGGED]}"
            )
            self._warn("dead_letter", text, error)

    def skipped(self, attempt: Attempt, skip: Skip) -> None:
        if self._waiting:
            self._stops_waiting(attempt)
        self.debug(attempt, f"is not handled: {skip.reason}")
        self._runtime.telemetry.skipped(*self._names, skip.reason)
        if skip.warning is not None:
            self._warn(skip.reason, skip.warning)
        if skip.reason == "expired":
            text = "%s: message %r is not handled: expired."
            log.info(text, self._label, attempt.id, extra=self._fields(attempt))
            self._warn(
                "expired",
                f"Messages are dropped unhandled because their ttl has run out, such as "
                f"{attempt.id!r} at {attempt.headers[wire.EXPIRES][:40]}. If they have not waited "
                "that long, their publisher's clock is behind this worker's.",
            )

    def cancelled(self, attempt: Attempt, reason: str) -> None:
        """A running handler is given up. Those that go together share a line of the log."""
        self._runtime.telemetry.cancelled(*self._names, reason)
        self.debug(attempt, f"is cancelled: {reason}")
        if not self._cancelled:
            asyncio.get_running_loop().call_soon(self._log_cancelled)
        self._cancelled.setdefault(reason, []).append(attempt)

    def _log_cancelled(self) -> None:
        while self._cancelled:
            reason, attempts = self._cancelled.popitem()
            log.warning(
                "%s: cancelled the handler of %s, because %s.",
                *(self._label, _ids(attempts), _CANCELLED_BECAUSE[reason]),
                extra=attempts[0].log_fields(),
            )

    def lapsed(self, running: Sequence[Attempt], lease: float) -> None:
        if running:
            self._warn(
                "lease",
                f"Its lease of {lease:g} s ran out while it was running {_ids(running)}, "
                "so other workers may repeat them. A handler "
                "held the event loop or the GIL, the process was paused, or the broker did not "
                "answer. Move such work to a thread or a process, or raise lease.",
            )

    def broke(self, attempt: Attempt, error: BaseException) -> None:
        """Something raised outside the steps that catch a handler's errors."""
        text = (
            f"An error outside the handler counts as a failed attempt of message {attempt.id!r}. "
            f"{describe_error(error)[:_MAX_LOGGED]}"
        )
        self._warn("error", text, error)

    def _if_new(self, outcome: str, error: BaseException | None) -> BaseException | None:
        """An error, unless the log has lately had the traceback of one from the same place."""
        if (now := self._runtime.clock.monotonic()) - self._traced_since > RECENT:
            self._traced, self._traced_since = set(), now
        inner = error
        while isinstance(inner, BaseExceptionGroup):
            inner = inner.exceptions[0]
        frames = traceback.walk_tb(inner.__traceback__ if inner else None)
        cause = outcome, type(inner), *((frame.f_code, line) for frame, line in frames)
        seen = cause in self._traced
        self._traced.add(cause)
        return None if seen else error

    def _hint_at_breaker(self, cause: type[BaseException]) -> None:
        if (now := self._runtime.clock.monotonic()) - self._counting_since > RECENT:
            self._deaths.clear()
            self._counting_since = now
        self._deaths[cause] += 1
        if self._deaths[cause] == _MANY_DEAD:
            self._hinted = True
            log.warning(
                "%s: %d messages have run out of attempts with %s. If something that the handler "
                "needs is down, breaker=Breaker(on=%s) would keep them waiting instead.",
                *(self._label, _MANY_DEAD, cause.__name__, cause.__name__),
            )

    def _warn(self, cause: str, text: str, error: BaseException | None = None) -> None:
        self._runtime.conditions.show(self._label, cause, text, RECENT, error)

    def _fields(self, attempt: Attempt) -> dict[str, Any]:
        fields = attempt.log_fields()
        if self._runtime.settings.log_payloads and not attempt.confidential:
            fields["payload"] = attempt.body[:4096].decode(errors="backslashreplace")
        return fields


def _ids(attempts: Sequence[Attempt]) -> str:
    more = f" and {len(attempts) - 5:,} more" if len(attempts) > 5 else ""
    return ", ".join(repr(attempt.id) for attempt in attempts[:5]) + more
