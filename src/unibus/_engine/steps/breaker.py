"""A subscription's circuit breaker: it watches outcomes, and is a gate while it is open."""

from __future__ import annotations

import math
from collections.abc import Sequence

from unibus._api.retry import Breaker
from unibus._api.subscription import Subscription
from unibus._codec import wire
from unibus._engine.consume.job import Job
from unibus._engine.control.gates import Gate, Gates
from unibus._engine.services import Services
from unibus._engine.steps.attempt import Attempt, Dead, Outcome, Park, Skip, Step
from unibus._util.logs import log
from unibus._util.text import describe_error

# A sweep stores a copy of each message that it passes, so a long one is followed by a long rest.
_SWEPT_PER_PROBE = 10


class BreakerState(Gate):
    """A failed probe goes to the back of the queue, so each probe is another message.

    Some brokers deliver due retries first, so enough messages that always fail could fill the
    window for ever. A sweep, between two probes, parks those again unrun to see what is behind.
    """

    whole_batches = False
    gates: Gates
    """Set once the dispatcher exists."""

    def __init__(
        self, services: Services, subscription: Subscription, policy: Breaker, *, ordered: bool
    ) -> None:
        self._services = services
        self._clock = services.clock
        self._subscription = subscription
        self._policy = policy
        self._failures: list[str] = []
        """The id at each failure since the last success."""
        self._opened_at: float | None = None
        self._next_probe = math.inf
        self._window = math.inf if ordered else subscription.slots + subscription.prefetch
        self._until_sweep = self._window
        """How many more probes may fail before the next sweep."""
        self._sweep_ends = 0.0
        self._failed_here: set[str] | None = set()
        """Until this worker's first success, the ids that have failed in it."""
        self._measure()

    def is_open(self) -> bool:
        return self._opened_at is not None

    def wrap(self, inner: Step) -> Step:
        async def step(attempt: Attempt) -> Outcome:
            if self._sweep_ends and (park := self._swept(attempt)) is not None:
                return park
            outcome = await inner(attempt)
            if outcome is None and not attempt.abandoned:
                self._succeeded()
            elif self.is_open() and _missed_the_handler(outcome):
                self._let_another_pass()
            return outcome

        return step

    def failed(self, attempt: Attempt, errors: Sequence[BaseException]) -> float | None:
        """Note a failure. If it is to spend no attempt, returns how long the message waits."""
        policy, now = self._policy, self._clock.now()
        error = next((each for each in errors if isinstance(each, policy.on)), None)
        if error is None:
            return None
        held = wire.WAITING_SINCE in attempt.headers
        if self._opened_at is not None:
            self._until_sweep -= 1
            if held and self._until_sweep <= 0:
                self._sweep_ends, self._until_sweep = now + policy.probe, 1
                self._let_another_pass()
            return policy.probe if now - self._opened_at < policy.patience else None
        self._failures.append(attempt.id)
        trips = len(self._failures) >= policy.failures or self._is_last_chance(attempt)
        if self._failed_here is None:
            # One that was held, and fails again after others have succeeded, is itself at fault.
            spared = trips and not held
        else:
            # Each worker that starts during an outage has to find it out, and would do so at the
            # cost of the same few messages.
            spared = trips or ((held or attempt.number > 1) and attempt.id not in self._failed_here)
            self._failed_here.add(attempt.id)
        if trips:
            self._open(error)
        return policy.probe if spared else None

    def opens_at(self) -> float:
        return self._next_probe

    def passed(self, job: Job) -> None:
        self._next_probe = self._clock.now() + self._policy.probe

    def close(self) -> None:
        """The subscription has stopped."""
        self._services.warnings.hide(self._subscription.label, "breaker")
        self._services.telemetry.instruments.breakers.pop(self, None)

    def _is_last_chance(self, attempt: Attempt) -> bool:
        """Whether a message is about to die of what looks like an outage.

        Where few run at a time, as on an ordered topic, they would die before enough had failed.
        """
        if attempt.number < self._subscription.retry.attempts:
            return False
        own = self._failures.count(attempt.id)
        return own > 1 and (own < len(self._failures) or Exception not in self._policy.on)

    def _swept(self, attempt: Attempt) -> Park | None:
        since = wire.parse_time(attempt.headers.get(wire.WAITING_SINCE))
        if since is None or self._clock.now() >= self._sweep_ends:
            self._sweep_ends = 0.0
            return None
        self._until_sweep += 1 / _SWEPT_PER_PROBE
        self._let_another_pass()
        return Park(self._sweep_ends, attempt.number, since=since.timestamp())

    def _let_another_pass(self) -> None:
        self._next_probe = 0.0
        self.gates.changed()

    def _open(self, error: BaseException) -> None:
        now, policy = self._clock.now(), self._policy
        self._opened_at, self._next_probe = now, now + policy.probe
        self.gates.add(self)
        self._measure()
        text = (
            f"Its breaker is open after {len(self._failures)} failures in a row. Messages wait "
            f"and spend no attempt, and one is tried every {policy.probe:g} s. "
            f"{describe_error(error)[:500]}"
        )
        self._services.warnings.show(self._subscription.label, "breaker", text, error=error)

    def _succeeded(self) -> None:
        self._failures.clear()
        self._failed_here = None
        if self._opened_at is not None:
            label, lasted = self._subscription.label, self._clock.now() - self._opened_at
            self._opened_at, self._sweep_ends, self._until_sweep = None, 0.0, self._window
            self._measure()
            self._services.warnings.hide(label, "breaker")
            self.gates.remove(self)
            log.info("%s: its breaker has closed after %.0f s, and work goes on.", label, lasted)

    def _measure(self) -> None:
        telemetry, subscription = self._services.telemetry, self._subscription
        attributes = telemetry.attributes(subscription.topic_name, subscription.group)
        telemetry.instruments.breakers[self] = attributes, self.is_open()


def _missed_the_handler(outcome: Outcome) -> bool:
    return isinstance(outcome, Skip) or (isinstance(outcome, Dead) and outcome.reason == "invalid")
