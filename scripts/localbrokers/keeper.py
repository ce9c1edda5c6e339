"""The parent of one broker's processes, which ends them when its owner goes.

PR_SET_PDEATHSIG alone cannot do this: it fires when the starting thread ends,
removes no data and exists only on Linux. As their parent, the keeper also knows
that a pid it signals has not been reused.

This file runs as a script, so it imports nothing from its package.
"""

import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1


class Keeper:
    """The owner's side. Safe to call from any thread."""

    def __init__(self, folder: Path) -> None:
        self._lock = threading.Lock()
        self._serial = 0
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            text=True,
            start_new_session=True,
        )

    def call(self, method: str, *args: object) -> Any:
        """Run a method of `_Children` in the keeper."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None
        assert replies is not None
        with self._lock:
            if requests.closed:
                raise RuntimeError("this broker was stopped; start a new one")
            self._serial += 1
            print(json.dumps([self._serial, method, args]), file=requests, flush=True)
            for line in replies:
                serial, error, result = json.loads(line)
                # An interrupted call leaves its reply behind.
                if serial == self._serial:
                    if error:
                        raise OSError(error)
                    return result
        raise OSError("the broker's keeper process has died")

    def close(self) -> None:
        """End every process and remove the folder."""
        with self._lock:
            if self._process.returncode is None:
                # An explicit request, because a forked child may hold the pipe open.
                self._process.communicate("\n")


def _parents() -> dict[int, int]:
    """The parent of every live process."""
    if sys.platform == "linux":
        rows = []
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                stat = Path("/proc", pid, "stat").read_text(errors="replace")
                rows.append([pid, *stat.rpartition(")")[2].split()[:2]])
    else:
        table = subprocess.check_output(["ps", "-A", "-o", "pid=,stat=,ppid="], text=True)
        rows = [line.split() for line in table.splitlines()]
    return {int(row[0]): int(row[2]) for row in rows if len(row) == 3 and row[1][0] != "Z"}


def _send(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def _freeze_tree(root: int) -> list[int]:
    """Stop a process and its descendants, and return them, parents first.

    A process group would miss some: PostgreSQL and Erlang give children their
    own sessions. A stopped parent neither forks nor reaps, so the list holds.
    """
    tree: list[int] = []
    level = [root]
    while level:
        for pid in level:
            _send(pid, signal.SIGSTOP)
        tree += level
        level = [pid for pid, parent in _parents().items() if parent in level]
    return tree


def _die_with_keeper() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


class _Children:
    def __init__(self) -> None:
        self.all: dict[str, subprocess.Popen[bytes]] = {}
        self._abort_signals: dict[str, int | None] = {}

    def spawn(
        self,
        key: str,
        argv: list[str],
        env: dict[str, str],
        log: str,
        ids: list[int] | None,
        abort_signal: int | None,
    ) -> None:
        self._abort_signals[key] = abort_signal
        with Path(log).open("ab") as output:
            self.all[key] = subprocess.Popen(
                argv,
                env=env,
                cwd=Path(log).parent,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                user=ids[0] if ids else None,
                group=ids[1] if ids else None,
                extra_groups=[] if ids else None,
                start_new_session=True,
                preexec_fn=_die_with_keeper,  # Safe: the keeper has one thread.
            )

    def pid(self, key: str) -> int | None:
        child = self.all.get(key)
        return child.pid if child and child.poll() is None else None

    def status(self, key: str) -> int | None:
        return self.all[key].poll()

    def send(self, key: str, number: int) -> None:
        if pid := self.pid(key):
            _send(pid, number)

    def freeze(self, key: str) -> None:
        if pid := self.pid(key):
            _freeze_tree(pid)

    def thaw(self, key: str) -> None:
        if pid := self.pid(key):
            for member in reversed(_freeze_tree(pid)):
                _send(member, signal.SIGCONT)

    def kill(self, key: str) -> None:
        if pid := self.pid(key):
            tree = _freeze_tree(pid)
            for member in reversed(tree):
                _send(member, signal.SIGKILL)
            self.all[key].wait()
            deadline = time.monotonic() + 10
            while _parents().keys() & tree and time.monotonic() < deadline:
                time.sleep(0.01)

    def end(self, key: str) -> None:
        if number := self._abort_signals[key]:
            self.thaw(key)
            self.send(key, number)
            with suppress(subprocess.TimeoutExpired):
                self.all[key].wait(2)
        self.kill(key)


def _serve(owner: int, children: _Children) -> None:
    ending: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: ending.append(received))
    pending = b""
    while not ending and os.getppid() == owner:
        if not select.select([0], [], [], 0.5)[0]:
            continue
        if not (data := os.read(0, 65536)):
            return
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            if not line:
                return
            serial, method, args = json.loads(line)
            try:
                reply = [serial, None, getattr(children, method)(*args)]
            except OSError as error:
                reply = [serial, str(error), None]
            os.write(1, json.dumps(reply).encode() + b"\n")


def _main(owner: int, folder: str) -> None:
    children = _Children()
    try:
        with suppress(BrokenPipeError):
            _serve(owner, children)
    finally:
        for key in reversed(children.all):
            children.end(key)
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(int(sys.argv[1]), sys.argv[2])
