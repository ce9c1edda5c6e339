"""`unibus run --workers` and `--reload`: keep worker processes running.

Each of several inherits two sockets. On one it serves its own probes, for the supervisor to ask. On
the other, its line, it says that it has started, and it stops when the far end closes: so a
supervisor that is killed stops its workers just as one that is asked to.
"""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from unibus import Health
from unibus._engine.process import on_signals
from unibus._util.logs import log
from unibus.cli.output import CommandError, err
from unibus.cli.worker import probes
from unibus.driver import spawn, wait_for

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0
_STABLE_AFTER = 60.0
_PROBE_TIMEOUT = 5.0
_TIME_TO_CLOSE = 15.0


class Supervisor:
    """Runs `unibus ARGUMENTS` in each worker. It never imports the application."""

    def __init__(self, arguments: Sequence[str], count: int, say: Callable[[str], None]) -> None:
        self._arguments = arguments
        self._say = say
        self._workers: dict[int, _Worker | None] = dict.fromkeys(range(1, count + 1))
        self._started = asyncio.Event()
        self._stopping = asyncio.Event()
        self._signals = 0
        self._failed = False

    async def run(self, health: tuple[str, int] | None) -> bool:
        """Supervise until a signal, and say whether the workers started and stopped in order."""
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(on_signals(self._on_signal))
            for number in (signal.SIGUSR1, signal.SIGUSR2):
                asyncio.get_running_loop().add_signal_handler(number, self._send, number)
            if health is not None:
                self._say(await stack.enter_async_context(probes.serving(self._health, health)))
            await asyncio.gather(*(spawn(self._keep(number)) for number in self._workers))
        return not self._failed

    async def _keep(self, number: int) -> None:
        # The first goes ahead, so that an application which cannot start says so once.
        if number > 1:
            await self._started.wait()
        wait = _FIRST_WAIT
        while not self._stopping.is_set():
            began = time.monotonic()
            status = await self._run_one(number)
            if self._stopping.is_set():
                return
            if not self._started.is_set():
                if status != 1:  # With 1, it has said why.
                    log.error("Worker %d %s before it had started.", number, _fate(status))
                self._failed = True
                self._stop()
                return
            if time.monotonic() - began > _STABLE_AFTER:
                wait = _FIRST_WAIT
            log.warning("Worker %d %s. Restarting it in %g s.", number, _fate(status), wait)
            await wait_for(self._stopping, wait)
            wait = min(2 * wait, _LONGEST_WAIT)

    async def _run_one(self, number: int) -> int:
        try:
            worker = self._workers[number] = await _Worker.start(self._arguments, self._started.set)
        except OSError as error:
            log.error("Cannot start worker %d: %s.", number, error.strerror)
            return 1
        if self._stopping.is_set():
            worker.stop()
        status = await worker.ended()
        self._workers[number] = None
        if self._stopping.is_set() and status and worker.started:
            self._failed = True
            log.error("Worker %d %s while it was stopping.", number, _fate(status))
        return status

    def _on_signal(self) -> None:
        self._signals += 1
        if self._signals == 1:
            log.info("Stopping. Running handlers may finish; another signal cancels them.")
            self._stop()
        elif self._signals == 2:
            # A worker cancels on its own second signal, and two of one kind could merge.
            self._send(signal.SIGTERM)
            self._send(signal.SIGINT)
        else:
            self._send(signal.SIGKILL)

    def _stop(self) -> None:
        # Not by a signal: systemd sends one to every process, and a second would end the grace.
        self._stopping.set()
        self._started.set()
        for worker in filter(None, self._workers.values()):
            worker.stop()

    def _send(self, number: int) -> None:
        for worker in filter(None, self._workers.values()):
            # One that is starting may have no handler for it yet, and is stopped in any case.
            if worker.started or number == signal.SIGKILL:
                with contextlib.suppress(ProcessLookupError):
                    worker.process.send_signal(number)

    async def _health(self, path: str) -> Health:
        async def ask(worker: _Worker | None) -> Health:
            # A restart is under way already, so only readiness fails for it.
            absent = Health({} if path == "/livez" else {"process": "It is starting."})
            if worker is None or not worker.started:
                return absent
            try:
                async with asyncio.timeout(_PROBE_TIMEOUT):
                    return await probes.ask(worker.address, path)
            except TimeoutError:
                return Health({"process": f"It has not answered for {_PROBE_TIMEOUT:g} s."})
            except (OSError, ValueError):
                return absent

        if self._stopping.is_set() and path == "/readyz":
            return Health({"worker": "It is stopping."})
        answers = list(enumerate(await asyncio.gather(*map(ask, self._workers.values())), 1))
        return Health(
            {f"worker {n}: {key}": text for n, a in answers for key, text in a.reasons.items()},
            {f"worker {n}: {key}": text for n, a in answers for key, text in a.warnings.items()},
        )


@dataclass
class _Worker:
    """One process, as its supervisor sees it."""

    process: asyncio.subprocess.Process
    _line: socket.socket
    address: tuple[str, int]
    _on_start: Callable[[], None]
    started: bool = False

    def __post_init__(self) -> None:
        asyncio.get_running_loop().add_reader(self._line, self._hear)

    @classmethod
    async def start(cls, arguments: Sequence[str], on_start: Callable[[], None]) -> "_Worker":
        ours, theirs = socket.socketpair()
        with theirs, socket.create_server(("127.0.0.1", 0)) as listener:
            fds = theirs.fileno(), listener.fileno()
            # A session of its own keeps Ctrl-C from it, and gathers whatever it starts.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "unibus", *arguments, "--supervisor", *map(str, fds)),
                env=_environment(),
                pass_fds=fds,
                start_new_session=True,
            )
            return cls(process, ours, listener.getsockname(), on_start)

    def stop(self) -> None:
        with contextlib.suppress(OSError):
            self._line.shutdown(socket.SHUT_WR)

    async def ended(self) -> int:
        status = await self.process.wait()
        asyncio.get_running_loop().remove_reader(self._line)
        self._line.close()
        # Its forked children would keep its connections open, and so its messages held.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        return status

    def _hear(self) -> None:
        asyncio.get_running_loop().remove_reader(self._line)
        with contextlib.suppress(OSError):
            if self._line.recv(1):
                self.started = True
                self._on_start()


class Supervised:
    """A worker's own end of its sockets. A thread watches the line, as the loop may be stuck."""

    def __init__(self, line: int, listener: int) -> None:
        self.listener = socket.socket(fileno=listener)
        self._line = socket.socket(fileno=line)
        for each in (self.listener, self._line):
            each.set_inheritable(False)
        self.grace = 0.0
        self._started = False
        self._dismissed = threading.Event()
        threading.Thread(target=self._watch, name="unibus supervised", daemon=True).start()

    async def until_dismissed(self) -> None:
        """Tell the supervisor that this worker has started, and return when it is to stop."""
        self._started = True
        with contextlib.suppress(OSError):
            self._line.send(b"!")
        while not self._dismissed.is_set():
            await asyncio.sleep(0.1)

    def _watch(self) -> None:
        with contextlib.suppress(OSError):
            self._line.recv(1)
        self._dismissed.set()
        if not self._started:
            os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(self.grace + _TIME_TO_CLOSE)
        log.error("This worker has not stopped within its grace period.")
        os.killpg(os.getpid(), signal.SIGKILL)


def _environment() -> dict[str, str]:
    """`opentelemetry-instrument` takes its hook off PYTHONPATH, but the workers need it."""
    hook = os.path.dirname(getattr(sys.modules.get("sitecustomize"), "__file__", None) or "")
    if os.path.basename(hook) != "auto_instrumentation":
        return dict(os.environ)
    path = filter(None, [hook, os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path)}


def _fate(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


_INTERVAL_MS = 300


def reload_on_edit(arguments: Sequence[str]) -> None:
    """Run `unibus ARGUMENTS`, again after each edit, until a signal."""
    worker: subprocess.Popen[bytes] | None = None
    stopping = False

    def stop(*_: object) -> None:
        nonlocal stopping
        stopping = True
        if worker is not None:
            _ask_to_stop(worker)

    edits = _edits()
    next(edits)  # The watch has begun, so no edit after the worker's start is missed.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    while not stopping:
        # -B, because cached bytecode misses an edit made within the same second. A session of its
        # own, or Ctrl-C would reach the worker twice and cut its grace period short.
        command = [sys.executable, "-B", "-m", "unibus", *arguments]
        group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
        with subprocess.Popen(command, start_new_session=True, creationflags=group) as process:
            worker, reported = process, False
            try:
                while not stopping and not (changed := next(edits)):
                    if process.poll() is not None and not reported:
                        err("The worker has ended. Waiting for an edit.")
                        reported = True
                if not stopping:
                    err(f"{min(changed)} changed. Restarting.")
            finally:
                if not stopping:
                    _ask_to_stop(process)
        worker = None


def _ask_to_stop(process: subprocess.Popen[bytes]) -> None:
    # On Windows, SIGTERM would end it in the middle of a handler.
    if process.poll() is None:
        process.send_signal(getattr(signal, "CTRL_BREAK_EVENT", signal.SIGTERM))


def _edits() -> Iterator[list[Path]]:
    """The sources that have changed, which may be none, a few times a second."""
    try:
        from watchfiles import watch
    except ModuleNotFoundError:
        hint = 'Install the extra "unibus[reload]".'
        raise CommandError(f"--reload needs watchfiles. {hint}") from None
    root = Path.cwd()
    try:
        # Filtered here, because `watch` yields nothing while files that it ignores keep changing.
        for changes in watch(
            root,
            watch_filter=None,
            debounce=_INTERVAL_MS,
            rust_timeout=_INTERVAL_MS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        ):
            paths = (Path(os.path.relpath(name, root)) for _, name in changes)
            yield [path for path in paths if _is_source(path)]
    except OSError as error:
        raise CommandError(
            f"Cannot watch {root}: {error}. Set WATCHFILES_FORCE_POLLING=true to poll instead."
        ) from None


def _is_source(path: Path) -> bool:
    return (path.suffix == ".py" or path.name in ("unibus.toml", ".env")) and not any(
        folder.name.startswith(".")
        or folder.name in ("__pycache__", "node_modules")
        or (folder / "pyvenv.cfg").exists()
        for folder in path.parents[:-1]
    )
