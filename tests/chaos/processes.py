"""The processes under test."""

import logging
import multiprocessing
import os
import signal
import threading
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from chaos.history import Writer


@dataclass(frozen=True)
class Seat:
    """What a role's function is given, in its own process."""

    name: str
    folder: Path
    history: Writer
    settings: dict


@dataclass(eq=False)
class Member:
    name: str
    role: str
    process: multiprocessing.Process
    expected_exit: int | None = None

    def signal(self, number):
        if self.process.exitcode is None:
            os.kill(self.process.pid, number)

    def end(self, number):
        """Send SIGKILL or SIGTERM, and expect the exit status that goes with it."""
        self.expect(number)
        self.signal(number)

    def expect(self, number):
        self.expected_exit = 0 if number == signal.SIGTERM else -number

    @property
    def gone(self):
        return self.process.exitcode is not None


class Fleet:
    """Starts processes by role. `roles` maps each role to a module-level function of a `Seat`.

    With `preload` they are forked from a server that has imported those modules, which saves a
    second of CPU for each of the many that a run starts.
    """

    def __init__(self, folder, roles, settings, preload=None):
        self._folder, self.roles, self._settings = folder, roles, settings
        self._context = multiprocessing.get_context("forkserver" if preload else "spawn")
        if preload:
            self._context.set_forkserver_preload(preload)
        self._started = Counter()
        self.members = []

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for member in self.members:
            member.signal(signal.SIGKILL)
            member.process.join()

    def start(self, role, **settings):
        self._started[role] += 1
        name = f"{role}{self._started[role]}"
        arguments = self.roles[role], self._folder, name, self._settings | settings
        member = Member(name, role, self._context.Process(target=_main, args=arguments, name=name))
        member.process.start()
        self.members.append(member)
        return member

    def serving(self, role):
        """The members of a role that have not been told to go."""
        return [m for m in self.members if m.role == role and m.expected_exit is None]

    def surprises(self):
        return [
            f"{member.name} exited with status {member.process.exitcode}; see {member.name}.log"
            for member in self.members
            if member.gone and member.process.exitcode != member.expected_exit
        ]


def _main(function, folder, name, settings):
    with Path(folder, f"{name}.log").open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s %(message)s")
    threading.Thread(target=_die_with_parent, daemon=True).start()
    function(Seat(name, folder, Writer(folder, name), settings))


def _die_with_parent():
    multiprocessing.parent_process().join()
    os._exit(1)
