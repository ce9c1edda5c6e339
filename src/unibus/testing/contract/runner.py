"""Run the whole suite against one URL, and judge each promise."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from unibus import Bus, ConfigError
from unibus.testing.contract.checks import Broken
from unibus.testing.contract.harness import NAMESPACE, PATIENCE, throwaway
from unibus.testing.contract.promises import cases
from unibus.testing.contract.registry import PROMISES, Case

JOBS = 4


@dataclass(frozen=True)
class Result:
    """How one case ended."""

    case: Case
    seconds: float
    error: str | None = None
    """What went wrong, or None if the case passed."""
    unsupported: str | None = None
    """What is lacking, if the case was skipped or passed by seeing `Unsupported` raised."""


@dataclass(frozen=True)
class Verdict:
    """How one promise fared."""

    promise: int
    results: tuple[Result, ...]
    """One for each of its cases that applies to the backend."""

    @property
    def title(self) -> str:
        return PROMISES[self.promise]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.error is not None]

    @property
    def status(self) -> Literal["held", "failed", "unsupported"]:
        """A promise is unsupported if the backend, or this server, rules out all its cases."""
        held = any(result.unsupported is None for result in self.results)
        return "failed" if self.failures else "held" if held else "unsupported"


async def verify(
    url: str,
    *,
    promises: Iterable[int] | None = None,
    options: Mapping[str, Any] | None = None,
    namespace: str = NAMESPACE,
    jobs: int = JOBS,
    patience: float = PATIENCE,
    on_result: Callable[[Result], object] | None = None,
    select: Callable[[Case], bool] | None = None,
) -> list[Verdict]:
    """Run every case that applies to a backend, `jobs` at a time, and return the verdicts.

    With `select`, only the cases that it accepts run.
    Raises a `UnibusError` if the backend cannot be opened. When cancelled it cleans up first, and
    tells `on_result` of anything that it had to leave behind.
    """
    numbers = sorted(set(PROMISES if promises is None else promises))
    if unknown := [number for number in numbers if number not in PROMISES]:
        raise ConfigError(f"There is no promise {unknown[0]}: they run from 1 to {len(PROMISES)}.")
    if jobs < 1 or not 0 < patience <= 3600:
        raise ConfigError("jobs must be at least 1, and patience more than 0 and at most 3600 s.")
    # A wrong URL or password is one prompt error, not a failure of every case.
    async with Bus(
        url, namespace=throwaway(namespace), provision=True, blob_store="", options=options
    ) as bus:
        chosen = [case for case in cases(bus.capabilities) if case.promise in numbers]
    chosen = list(filter(select, chosen))
    results: dict[Case, Result] = {}

    def finish(case: Case, started: float, error: str | None, lack: str | None = None) -> None:
        results[case] = Result(case, time.monotonic() - started, error, lack)
        if on_result is not None:
            on_result(results[case])

    async def work(queue: Iterator[Case]) -> None:
        for case in queue:
            started = time.monotonic()
            try:
                lack = await case.run(url, options=options, namespace=namespace, patience=patience)
            except asyncio.CancelledError as cancelled:
                if left := getattr(cancelled, "__notes__", None):
                    finish(case, started, "\n".join(left))
                raise
            except Exception as error:
                finish(case, started, _describe(error))
            else:
                finish(case, started, None, lack)

    together = (case for case in chosen if not case.alone)
    async with asyncio.TaskGroup() as group:
        for _ in range(min(jobs, len(chosen))):
            group.create_task(work(together))
    await work(case for case in chosen if case.alone)
    return [
        Verdict(number, tuple(results[case] for case in chosen if case.promise == number))
        for number in numbers
    ]


def _describe(error: BaseException) -> str:
    notes: list[str] = getattr(error, "__notes__", [])
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text = str(error) if isinstance(error, Broken) else f"{type(error).__name__}: {error}"
    return "\n".join([text, *notes])
