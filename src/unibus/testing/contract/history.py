"""The record of what handlers were given, and when."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from unibus import Message
from unibus.testing.contract.checks import check, equal, show

SENTINEL = "sentinel-"


@dataclass
class Run:
    """One call of a handler."""

    id: str
    attempt: int
    key: str | None
    worker: int
    started: float
    ended: float = math.inf
    outcome: Literal["running", "done", "failed", "cancelled", "killed"] = "running"
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


class History:
    """The runs of one group, on any number of workers."""

    def __init__(self) -> None:
        self.runs: list[Run] = []
        self.sentinels: set[str] = set()

    def is_sentinel(self, message: Message[bytes]) -> bool:
        """Note it, if it is one."""
        if message.id.startswith(SENTINEL):
            self.sentinels.add(message.id)
        return message.id in self.sentinels

    @contextlib.contextmanager
    def record(self, message: Message[bytes], worker: int) -> Iterator[None]:
        run = Run(message.id, message.attempt, message.key, worker, time.time())
        run.body, run.headers = message.body, dict(message.headers)
        self.runs.append(run)
        try:
            yield
        except BaseException as error:
            run.ended = time.time()
            run.outcome = "failed" if isinstance(error, Exception) else "cancelled"
            raise
        run.ended, run.outcome = time.time(), "done"

    @property
    def ids(self) -> list[str]:
        """The id of every run, in the order in which they started."""
        return [run.id for run in self.in_order()]

    @property
    def done(self) -> list[str]:
        """The id of every run that succeeded."""
        return [run.id for run in self.in_order() if run.outcome == "done"]

    @property
    def running(self) -> list[str]:
        return [run.id for run in self.runs if run.outcome == "running"]

    @property
    def workers(self) -> set[int]:
        """The workers that have finished a message."""
        return {run.worker for run in self.runs if run.outcome == "done"}

    def in_order(self) -> list[Run]:
        return sorted(self.runs, key=lambda run: run.started)

    def of(self, id: str) -> list[Run]:
        return [run for run in self.in_order() if run.id == id]

    def attempts(self, id: str) -> list[int]:
        return [run.attempt for run in self.of(id)]

    def check_backoff(self, id: str, *delays: float) -> None:
        """No attempt began sooner after the failure before it than its delay."""
        for before, after in itertools.pairwise(self.of(id)):
            if after.attempt > before.attempt:
                gap, delay = after.started - before.ended, delays[before.attempt - 1]
                check(
                    gap >= delay - 0.002,  # Due times travel rounded to milliseconds.
                    f"Attempt {after.attempt} of {id!r} came after {gap:.3f} s, not {delay} s.",
                )

    def check_one_at_a_time(self, key: str) -> None:
        runs = [run for run in self.in_order() if run.key == key]
        for before, after in itertools.pairwise(runs):
            check(
                before.ended <= after.started,
                f"{after.id!r} started while {before.id!r}, of the same key, was running.",
            )

    def check_order(self, key: str, published: list[str], *, repeats: bool = False) -> None:
        """A key's messages ran one at a time, none before its predecessor had succeeded.

        With `repeats`, a suffix may have run again, in order.
        """
        self.check_one_at_a_time(key)
        runs = [run for run in self.in_order() if run.key == key]
        due = 0
        for run in runs:
            position = published.index(run.id)
            check(
                position == due or (repeats and position < due),
                f"Key {key!r} ran out of order at {run.id!r}: {show([run.id for run in runs])}.",
            )
            due = position + (run.outcome == "done")
        equal(sorted({run.id for run in runs}), sorted(published), f"The messages of key {key!r}")

    def __str__(self) -> str:
        latest = ", ".join(f"{show(r.id, 40)}#{r.attempt} {r.outcome}" for r in self.runs[-6:])
        return f"{len(self.runs)} runs" + (f", ending with {latest}" if latest else "")
