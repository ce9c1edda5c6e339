"""Circuit breakers: a subscription's, which is a gate while it is open, and a tenant's."""

import math
import random
from collections.abc import Callable, Sequence

from unibus._api.retry import Breaker
from unibus._engine.control.gates import Gate, Gates, TenantPacer
from unibus._engine.runtime import Consumer
from unibus._engine.steps.attempt import Attempt, Outcome, Step, Wait
from unibus._util.logs import log
from unibus._util.text import describe_error, printable, withheld

# A sweep stores a copy of each message that it passes, so a long one is followed by a long rest.
_SWEPT_PER_PROBE = 10
_Tell = Callable[["Tenant", bool, str], None]


class BreakerState(Gate):
    """A failed probe goes to the back of the queue, so each probe is another message.

    Some brokers deliver due retries first, so enough messages that always fail could fill the
    window for ever. A sweep, between two probes, parks those again unrun to see what is behind.
    """

    whole_batches = False

    def __init__(self, consumer: Consumer, policy: Breaker, gates: Gates) -> None:
        runtime, subscription, _, group = consumer
        self._gates = gates
        self._runtime = runtime
        self._clock = runtime.clock
        self._subscription = subscription
        self._policy = policy
        self._failures: list[str] = []
        """The id at each failure since the last success."""
        self._opened_at: float | None = None
        self._next_probe = math.inf
        window = math.inf if group.topic.ordered else subscription.slots + subscription.prefetch
        self._window = window
        self._until_sweep = window
        """How many more probes may fail before the next sweep."""
        self._sweep_ends = 0.0
        self._failed_here: set[str] | None = set()
        """Until this worker's first success, the ids that have failed in it."""
        self._counted: dict[Attempt, bool] = {}
        self._measure()

    def wrap(self, inner: Step) -> Step:
        async def step(attempt: Attempt) -> Outcome:
            attempt.breaker = self
            return (self._swept(attempt) if self._sweep_ends else None) or await inner(attempt)

        return step

    def ended(self, attempt: Attempt, outcome: Outcome) -> None:
        counted = self._counted.pop(attempt, False)
        if outcome is None and not attempt.abandoned:
            self._failures.clear()
            opened_at, self._opened_at, self._failed_here = self._opened_at, None, None
            if opened_at is not None:
                self._closed(self._clock.monotonic() - opened_at)
        elif self._opened_at is not None and attempt.called and not counted:
            # A call that ends any other way says nothing of the outage, so it was no probe.
            self._probe_now()

    def failed(self, attempt: Attempt, errors: Sequence[BaseException]) -> float | None:
        """Note a failure. If it is to spend no attempt, returns how long the message waits."""
        policy, now = self._policy, self._clock.monotonic()
        error = next((each for each in errors if isinstance(each, policy.on)), None)
        if error is None:
            return None
        held, self._counted[attempt] = attempt.waiting_since("breaker") is not None, True
        if self._opened_at is not None:
            self._until_sweep -= 1
            if held and self._until_sweep <= 0:
                self._sweep_ends, self._until_sweep = now + policy.probe, 1
                self._probe_now()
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
            self._opened_at, self._next_probe = now, now + policy.probe
            self._opened(withheld(error) if attempt.confidential else error)
        return policy.probe if spared else None

    def opens_at(self, ahead: int) -> float:
        return math.inf if ahead else self._next_probe

    def take(self) -> None:
        self._next_probe = self._clock.monotonic() + self._policy.probe

    def close(self) -> None:
        """The subscription has stopped."""
        self._runtime.conditions.hide(self._subscription.label, "breaker")
        self._runtime.telemetry.instruments.breakers.pop(self, None)

    def _is_last_chance(self, attempt: Attempt) -> bool:
        """Whether a message is about to die of what looks like an outage.

        Where few run at a time, as on an ordered topic, they would die before enough had failed.
        """
        if attempt.number < self._subscription.retry.attempts:
            return False
        own = self._failures.count(attempt.id)
        return own > 1 and (own < len(self._failures) or Exception not in self._policy.on)

    def _swept(self, attempt: Attempt) -> Wait | None:
        left = self._sweep_ends - self._clock.monotonic()
        if left <= 0 or attempt.waiting_since("breaker") is None:
            self._sweep_ends = 0.0
            return None
        self._until_sweep += 1 / _SWEPT_PER_PROBE
        return Wait("breaker", left)

    def _probe_now(self) -> None:
        self._next_probe = -math.inf
        self._gates.changed()

    def _opened(self, error: BaseException) -> None:
        self._gates.add(self)
        self._measure()
        text = (
            f"Its breaker is open after {len(self._failures)} failures in a row. Messages wait "
            f"and spend no attempt, and one is tried every {self._policy.probe:g} s. "
            f"{describe_error(error)[:500]}"
        )
        self._runtime.conditions.show(self._subscription.label, "breaker", text, error=error)

    def _closed(self, lasted: float) -> None:
        label, self._sweep_ends, self._until_sweep = self._subscription.label, 0.0, self._window
        self._measure()
        self._runtime.conditions.hide(label, "breaker")
        self._gates.remove(self)
        log.info("%s: its breaker has closed after %.0f s, and work goes on.", label, lasted)

    def _measure(self) -> None:
        telemetry, subscription = self._runtime.telemetry, self._subscription
        attributes = telemetry.attributes(subscription.topic_name, subscription.group)
        telemetry.instruments.breakers[self] = attributes, self._opened_at is not None


class Tenant(BreakerState):
    """A breaker that is no gate, and a pacer. Without `breaker=` it hears of no failure."""

    needed_until = _booked = _outage = _least = 0.0

    def __init__(self, consumer: Consumer, gates: Gates, hashed: int, label: str, tell: _Tell):
        super().__init__(consumer, consumer.subscription.breaker or Breaker(), gates)
        self._tell, self.label, self._until_sweep = tell, label, math.inf
        rate, samples = self._subscription.rate, 100 if consumer.group.topic.ordered else 25
        self.pacer = TenantPacer(rate, self._clock, hashed, samples) if rate else None

    def failed(self, attempt: Attempt, errors: Sequence[BaseException]) -> float | None:
        self.needed_until = max(self.needed_until, self._clock.monotonic() + 9 * self._policy.probe)
        if (wait := super().failed(attempt, errors)) is None or self._opened_at is None:
            return wait
        self._outage = self._clock.monotonic() - self._opened_at
        return self.book() - self._clock.monotonic()

    def book(self) -> float:
        """Be a near probe, or wait longer as the outage lasts, so that copies stay few."""
        now, probe = self._clock.monotonic(), self._policy.probe
        self._least = min(self._least + probe / 20, 48 * probe)  # Only a large backlog needs more.
        latest = now + random.uniform(0.5, 1) * (8 * self._outage + self._least)
        if (turn := max(self._booked + probe, self._next_probe)) <= latest:
            self._booked = turn
        return min(turn, latest)

    def _opened(self, error: BaseException) -> None:
        self._outage, self._least, self._booked = 0.0, 4 * self._policy.probe, -math.inf
        self._tell(self, True, f"has opened. {printable(describe_error(error)[:500])}")

    def _closed(self, lasted: float) -> None:
        self._tell(self, False, f"has closed after {lasted:.0f} s.")

    def _measure(self) -> None:
        """Tenants are counted, since a series for each would have no bound."""
