"""What becomes of a handler's failures: retries, waits and the circuit breaker."""

import contextlib
import random
import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import TypeAlias

from unibus._util.validators import Duration, count, seconds
from unibus.errors import ConfigError, UnibusError

Errors: TypeAlias = type[BaseException] | Iterable[type[BaseException]]


class RetryLater(UnibusError):
    """Raise this in a handler to run the message again later, spending no attempt.

    `after` is a duration, a time with a zone, or the text of an HTTP Retry-After header.
    """

    def __init__(self, after: Duration | datetime) -> None:
        self._until = _moment(after)
        if self._until is not None:
            after = self._until - time.time()
        elif isinstance(after, timedelta):
            after = after.total_seconds()
        # A wait that was worked out from a deadline may have just run out.
        past = isinstance(after, int | float) and after < 0
        self.after = 0.0 if past else seconds(after, "RetryLater's wait", zero=True)
        super().__init__(self.after)

    def wait(self, now: float) -> float:
        """Seconds from `now`, which in a test is virtual."""
        return self.after if self._until is None else max(0.0, self._until - now)

    def __str__(self) -> str:
        return f"in {self.after:g} s"


def _moment(value: object) -> float | None:
    if isinstance(value, str) and ":" in (text := value.strip()):
        with contextlib.suppress(ValueError):
            value = datetime.fromisoformat(text)
        with contextlib.suppress(ValueError):
            date = parsedate_to_datetime(text)
            value = date if date.tzinfo else date.replace(tzinfo=UTC)
    if isinstance(value, datetime) and not value.tzinfo:
        raise ConfigError(f"RetryLater's time needs a time zone, and {value} has none.")
    return value.timestamp() if isinstance(value, datetime) else None


@dataclass(frozen=True, init=False)
class Retry:
    """How often a failing message is run, and how long it waits in between.

    `attempts` counts every run, the first too. The first wait is `delay`, and each later one is
    `factor` times longer, up to `max_delay`. `jitter` lengthens a wait by up to that fraction.
    `delays` lists the waits instead. It sets `attempts` and has no jitter, unless those are given,
    and its last wait repeats.

    Only exceptions of the classes `on` are retried, and none of `give_up_on`. The others go
    straight to the dead letters.
    """

    attempts: int
    delay: float
    factor: float
    max_delay: float
    jitter: float
    on: tuple[type[BaseException], ...]
    give_up_on: tuple[type[BaseException], ...]
    delays: tuple[float, ...] | None

    def __init__(
        self,
        attempts: int | None = None,
        delay: Duration = 1.0,
        factor: float = 2.0,
        max_delay: Duration = 300.0,
        jitter: float | None = None,
        *,
        on: Errors = BaseException,
        give_up_on: Errors = (),
        delays: Iterable[Duration] | None = None,
    ) -> None:
        waits = None
        if delays is not None:
            if isinstance(delays, str) or not isinstance(delays, Iterable):
                raise ConfigError(f"Retry's delays must be a list of waits, not {delays!r}.")
            waits = tuple(seconds(wait, "Each of Retry's delays", zero=True) for wait in delays)
            if not waits:
                raise ConfigError("Retry's delays is empty. For no retry, write attempts=1.")
            if (delay, factor, max_delay) != (1, 2, 300):
                raise ConfigError("Retry takes delays, or delay, factor and max_delay, not both.")
        if attempts is None:
            attempts = len(waits) + 1 if waits else 5
        if jitter is None:
            jitter = 0.0 if waits else 0.1
        for name, value, least in (("factor", factor, 1), ("jitter", jitter, 0)):
            if not (isinstance(value, int | float) and least <= value < float("inf")):
                raise ConfigError(f"Retry's {name} must be {least} or more, not {value!r}.")
        vars(self).update(
            attempts=count(attempts, "Retry's attempts"),
            delay=seconds(delay, "Retry's delay", zero=True),
            factor=float(factor),
            max_delay=seconds(max_delay, "Retry's max_delay", zero=True),
            jitter=float(jitter),
            on=_classes(on, "Retry's on"),
            give_up_on=_classes(give_up_on, "Retry's give_up_on"),
            delays=waits,
        )

    def backoff(self, attempt: int) -> float:
        """Seconds to wait after run number `attempt` has failed."""
        # `max_delay` caps the growth. It never cuts short a first delay that was asked for.
        ceiling = max(self.max_delay, self.delay)
        try:
            wait = min(self.delay * self.factor ** (attempt - 1), ceiling)
        except OverflowError:
            wait = ceiling if self.delay else 0.0
        if self.delays:
            wait = self.delays[min(attempt, len(self.delays)) - 1]
        return wait * (1 + self.jitter * random.random())


@dataclass(frozen=True, init=False)
class Breaker:
    """Stops a subscription's work while something that its handler needs is down.

    It opens after `failures` exceptions of the classes `on`, with no success between them, or
    sooner if a message would die of them. Then one message is tried every `probe` seconds, and a
    success closes it. Failures spend no attempt while it is open, up to `patience`. Each
    subscription in each process counts for itself.
    """

    on: tuple[type[BaseException], ...]
    failures: int
    probe: float
    patience: float

    def __init__(
        self,
        on: Errors = Exception,
        failures: int = 10,
        probe: Duration = 5.0,
        patience: Duration = "6h",
    ) -> None:
        vars(self).update(
            on=_classes(on, "Breaker's on"),
            failures=count(failures, "Breaker's failures"),
            probe=seconds(probe, "Breaker's probe"),
            patience=seconds(patience, "Breaker's patience"),
        )
        if not self.on:
            raise ConfigError("Breaker's on is empty, so it could never open.")


def _classes(value: Errors, what: str) -> tuple[type[BaseException], ...]:
    classes = tuple(value) if isinstance(value, Iterable) else (value,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise ConfigError(f"{what} must be an exception class or a tuple of them, not {value!r}.")
    return classes
