"""The record of what handlers were given and when, in this process or in another."""

import asyncio
import contextlib
import itertools
import json
import math
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from unibus import Message
from unibus.testing.contract.checks import Broken, check, equal, show

SENTINEL = "sentinel-"
KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
"""On Windows, SIGTERM ends a process at once, and becomes its exit code."""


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
                early = f"Attempt {after.attempt} of {id!r} came after {gap:.3f} s, not {delay} s."
                check(gap >= delay - 0.002, early)  # Due times travel rounded to milliseconds.

    def check_one_at_a_time(self, key: str) -> None:
        runs = [run for run in self.in_order() if run.key == key]
        for before, after in itertools.pairwise(runs):
            problem = f"{after.id!r} started while {before.id!r}, of the same key, was running."
            check(before.ended <= after.started, problem)

    def check_order(self, key: str, published: list[str], *, repeats: bool = False) -> None:
        """A key's messages ran one at a time, none before its predecessor had succeeded.

        With `repeats`, a suffix may have run again, in order.
        """
        self.check_one_at_a_time(key)
        runs = [run for run in self.in_order() if run.key == key]
        due = 0
        for run in runs:
            position = published.index(run.id)
            if position > due or (position < due and not repeats):
                ids = show([each.id for each in runs])
                raise Broken(f"Key {key!r} ran out of order at {run.id!r}: {ids}.")
            due = position + (run.outcome == "done")
        equal(sorted({run.id for run in runs}), sorted(published), f"The messages of key {key!r}")

    def __str__(self) -> str:
        latest = ", ".join(f"{show(r.id, 40)}#{r.attempt} {r.outcome}" for r in self.runs[-6:])
        return f"{len(self.runs)} runs" + (f", ending with {latest}" if latest else "")


class Process:
    """A worker that a case can signal or kill: the parent's side of `child.py`."""

    def __init__(self, history: History, number: int) -> None:
        self.number = number
        self.reports: dict[str, Any] = {}
        self.exit_code: int | None = None
        """Set once the process has ended and all that it wrote has been read."""
        self._history = history
        self._output: deque[str] = deque(maxlen=5)
        self._process: asyncio.subprocess.Process | None = None
        self._reader: asyncio.Task[None] | None = None

    async def start(self, **plan: Any) -> None:
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "unibus.testing.contract.child"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            limit=2**24,
            start_new_session=True,  # Ctrl-C is for the parent, which then cleans up.
        )
        self._reader = asyncio.create_task(self._read(self._process))
        # Not in the arguments, where any user of the machine could read the URL's password.
        self._tell(json.dumps(plan, default=os.fspath))

    def open_gate(self) -> None:
        """Let the handlers that were told to wait go on, and later ones not wait."""
        self._tell("open")

    def signal(self, number: int) -> None:
        # Not Process.send_signal, which polls and so can take the exit code away from asyncio.
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    async def kill(self) -> None:
        self.signal(KILL)
        if self._reader:
            await asyncio.shield(self._reader)

    def _tell(self, line: str) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.write(f"{line}\n".encode())

    async def _read(self, process: asyncio.subprocess.Process) -> None:
        running: dict[int, Run] = {}
        while process.stdout and (line := (await process.stdout.readline())):
            text, marker, event = line.decode(errors="replace").rstrip().partition("\x01")
            if text:
                self._output.append(text)
            match json.loads(event) if marker else None:
                case ["start", number, when, id, attempt, key]:
                    running[number] = Run(id, attempt, key, self.number, when)
                    self._history.runs.append(running[number])
                case ["end", number, when, outcome]:
                    run = running.pop(number)
                    run.ended, run.outcome = when, outcome
                case ["report", name, value]:
                    self.reports[name] = value
        code = await process.wait()
        if process.stdin:
            process.stdin.close()
        for run in running.values():
            # The moment of death is unknown, and a successor may have started before now.
            run.ended, run.outcome = run.started, "killed"
        self.exit_code = code

    def __str__(self) -> str:
        state = "is running" if self.exit_code is None else f"exited with {self.exit_code}"
        output = "".join(f"\n  {line[:200]}" for line in self._output)
        return f"Process {self.number} {state}.{output}"
