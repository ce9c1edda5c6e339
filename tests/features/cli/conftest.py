"""Running the command line: in this process where that will do, and as a process where not."""

import asyncio
import dataclasses
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support.waiting import until, until_sync
from unibus import Bus, Message, Reject, cli

PATIENCE = 90


@dataclasses.dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def records(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    @property
    def error(self):
        """The text of an expected error, which is short and no traceback."""
        assert self.status != 0, self.out
        text = self.err.partition("\n\n")[2] if self.status == 2 else self.err  # After the usage.
        assert text.startswith("Error: "), self.err
        assert len(text.splitlines()) <= 2, self.err
        return self.err


@pytest.fixture(autouse=True)
def folder(tmp_path, namespace, monkeypatch):
    """Each test works in an empty folder, with SQLite there, and leaves no module or variable."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("UNIBUS_URL", f"sqlite:///{tmp_path}/bus.db")
    monkeypatch.setenv("UNIBUS_NAMESPACE", namespace)
    return tmp_path


@pytest.fixture
def unibus(folder, capsys):
    """Runs a command, which like a new process imports the application afresh."""

    def run(*arguments):
        environment = dict(os.environ)
        capsys.readouterr()
        try:
            status = cli.main([str(argument) for argument in arguments])
        finally:
            os.environ.clear()
            os.environ.update(environment)
            sys.path_importer_cache.clear()
            for name, module in list(sys.modules.items()):
                if str(vars(module).get("__file__") if module else "").startswith(str(folder)):
                    del sys.modules[name]
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def write(folder):
    def write(name, text):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))

    return write


class Process(subprocess.Popen):
    """A command that is running, with its output in files."""

    def __init__(self, arguments, stem):
        self._paths = Path(f"{stem}.out"), Path(f"{stem}.err")
        with self._paths[0].open("w") as out, self._paths[1].open("w") as err:
            command = [sys.executable, "-m", "unibus", *map(str, arguments)]
            super().__init__(command, stdin=subprocess.PIPE, stdout=out, stderr=err)

    out = property(lambda self: self._paths[0].read_text())
    err = property(lambda self: self._paths[1].read_text())

    def says(self, text, times=1):
        def said():
            ended = self.poll() is not None
            found = (self.out + self.err).count(text) >= times
            assert found or not ended, self.err
            return found

        until_sync(said, f"the process to say {text!r}", timeout=PATIENCE)

    def stop(self):
        self.terminate()
        return self.wait(PATIENCE)


@pytest.fixture
def spawn(folder):
    processes = []

    def spawn(*arguments):
        processes.append(Process(arguments, folder / f"process-{len(processes)}"))
        return processes[-1]

    yield spawn
    for process in processes:
        process.kill()
        process.wait()
        process.stdin.close()


@pytest.fixture
def terminal(monkeypatch):
    """`terminal("y")` makes standard input a terminal on which that has been typed."""
    keyboard, device = os.openpty()
    with open(device) as stdin:

        def type_in(text):
            monkeypatch.setattr(sys, "stdin", stdin)
            os.write(keyboard, f"{text}\n".encode())

        yield type_in
    os.close(keyboard)


class Group:
    """The group "billing" on "orders", seen through the library."""

    def __init__(self, topic="orders"):
        self._topic = topic
        self.take()

    def take(self):
        """Handle all that is ready, and return it."""
        taken = []

        async def handle(message: Message[bytes]):
            taken.append(message)

        self._run(handle, [])
        return taken

    def bury(self, errors):
        """Dead-letter each `Outgoing` with its error."""
        reasons = {item.id: error for item, error in errors}

        async def handle(message: Message[bytes]):
            raise Reject(reasons[message.id])

        self._run(handle, [item for item, _ in errors])

    def _run(self, handler, items):
        async def main():
            bus = Bus()
            bus.subscribe(self._topic, group="billing")(handler)
            async with asyncio.timeout(PATIENCE), bus.running():
                await bus.publish_many(self._topic, items)

                async def drained():
                    stats = await bus.stats(self._topic, "billing")
                    return not (stats.ready or stats.in_flight)

                await until(drained)

        asyncio.run(main())


@pytest.fixture
def group_on():
    return Group


@pytest.fixture
def billing(folder):
    return Group()
