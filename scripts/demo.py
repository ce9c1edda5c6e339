"""Run examples/video_platform on one backend, and check what happened."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import logging
import os
import runpy
import shlex
import signal
import sys
import tempfile
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from pathlib import Path

import localbrokers
from unibus import Bus, UnibusError, cli

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "video_platform"
BACKENDS = ("sqlite", "memory", "rabbitmq", "kafka", "nats", "sqs", "postgres")
UPLOADED, APPROVED = "video.uploaded", "video.approved"
GROUPS = {"moderation": UPLOADED, "encoder": APPROVED, "indexer": APPROVED, "feeds": APPROVED}
PATIENCE = 90.0

Run = tuple[str, str, int, str]
"""A group, a video, an attempt, and "done" or "failed"."""
Dead = tuple[str, str, int, str]
"""A group, a video, its attempts, and the type of its error."""

VIDEOS = ("bread", "cats", "concert", "drone")
FIRST_RUNS: list[Run] = [
    *((g, video, 1, "done") for g in ("moderation", "indexer", "feeds") for video in VIDEOS),
    *(("encoder", video, 1, "done") for video in ("bread", "cats")),
    *(("encoder", "concert", n, "done" if n == 3 else "failed") for n in (1, 2, 3)),
    *(("encoder", "drone", n, "failed") for n in (1, 2, 3)),
]
REDRIVEN: Run = ("encoder", "drone", 1, "done")
MALFORMED: Dead = ("moderation", "garbled", 1, "ValidationError")
EXHAUSTED: Dead = ("encoder", "drone", 3, "RuntimeError")


class Failed(Exception):
    """The demo cannot go on."""


def heading(text: str) -> None:
    print(f"\n== {text}", flush=True)


class Processes:
    """Runs each command and each worker as a process of its own."""

    def __init__(self, wrapper: Sequence[str]) -> None:
        self._unibus = [*wrapper, sys.executable, "-m", "unibus"]
        self._workers: dict[str, asyncio.subprocess.Process] = {}

    async def command(self, *arguments: str) -> int:
        process = await asyncio.create_subprocess_exec(*self._unibus, *arguments)
        try:
            return await process.wait()
        finally:
            await self._stop(process)

    @contextlib.asynccontextmanager
    async def workers(self) -> AsyncIterator[None]:
        relays, ready = [], set[str]()

        async def relay(group: str, output: asyncio.StreamReader) -> None:
            async for line in output:
                text = line.decode().rstrip()
                print(f"{group:>10} | {text}", flush=True)
                if text.startswith(f"  {GROUPS[group]} -> {group}"):
                    ready.add(group)

        try:
            for group in GROUPS:
                self._workers[group] = process = await asyncio.create_subprocess_exec(
                    *(*self._unibus, "run", "app:bus", "--group", group),
                    stdout=asyncio.subprocess.PIPE,
                    stderr=asyncio.subprocess.STDOUT,
                    # Ctrl-C is for this script, which then stops each worker once.
                    start_new_session=True,
                )
                assert process.stdout is not None
                relays.append(asyncio.create_task(relay(group, process.stdout)))

            async def all_ready() -> bool:
                return len(ready) == len(GROUPS)

            if not await until(all_ready, self):
                raise Failed(f"The workers did not start within {PATIENCE:g} s.")
            yield
        finally:
            await asyncio.gather(*map(self._stop, self._workers.values()), *relays)
        self.check(allowed=0)

    def check(self, allowed: int | None = None) -> None:
        for group, process in self._workers.items():
            if process.returncode != allowed:
                raise Failed(f"The {group} worker ended with status {process.returncode}.")

    async def _stop(self, process: asyncio.subprocess.Process) -> None:
        try:
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                process.terminate()
                await asyncio.wait_for(process.wait(), 40)
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()
                await process.wait()


class OneProcess:
    """Runs everything here, because memory:// does not reach beyond a process."""

    async def command(self, *arguments: str) -> int:
        return await asyncio.to_thread(cli.main, arguments)

    @contextlib.asynccontextmanager
    async def workers(self) -> AsyncIterator[None]:
        print("On memory:// all four groups run in this process.")
        logging.basicConfig(stream=sys.stdout, level="INFO", format="%(levelname)10s | %(message)s")
        async with runpy.run_path("app.py", run_name="app")["bus"].running():
            yield

    def check(self) -> None:
        pass


async def until(condition: Callable[[], Awaitable[bool]], stage: Processes | OneProcess) -> bool:
    deadline = asyncio.get_running_loop().time() + PATIENCE
    while not await condition():
        stage.check()
        if asyncio.get_running_loop().time() > deadline:
            return False
        await asyncio.sleep(0.2)
    return True


def runs(data: Path) -> list[Run]:
    """Every run of a handler so far, from the journals that the workers keep."""
    journals = (path.read_text() for path in data.glob("journal-*.jsonl"))
    return [tuple(json.loads(line)) for text in journals for line in text.split("\n")[:-1]]


async def dead_letters(bus: Bus, groups: Sequence[str] = tuple(GROUPS)) -> list[Dead]:
    return [
        (group, json.loads(entry.body)["video_id"], entry.attempts, entry.error.partition(":")[0])
        for group in groups
        for entry in await bus.dead_letters(GROUPS[group], group).list()
    ]


def differences(what: str, seen: Sequence[Run], expected: Sequence[Run]) -> list[str]:
    missing, extra = Counter(expected) - Counter(seen), Counter(seen) - Counter(expected)
    return [
        *(f"missing {what}: {item}" for item in missing.elements()),
        *(f"unexpected {what}: {item}" for item in extra.elements()),
    ]


async def play(bus: Bus, stage: Processes | OneProcess, data: Path) -> list[str]:
    """Tell the story. Returns how it differed from the expected one."""

    async def unibus(*arguments: str) -> None:
        print(f"$ unibus {shlex.join(arguments)}", flush=True)
        if status := await stage.command(*arguments):
            raise Failed(f"That command ended with status {status}.")

    async def settled() -> bool:
        if len(runs(data)) < len(FIRST_RUNS):
            return False
        return len(await dead_letters(bus, ("moderation", "encoder"))) >= 2

    async def redriven() -> bool:
        return len(runs(data)) > len(FIRST_RUNS)

    heading("Start a worker for each group: unibus run app:bus --group GROUP")
    async with stage.workers():
        heading("Upload five videos: concert is flaky, drone always fails, garbled is malformed")
        await unibus("publish", UPLOADED, "--file", "uploads.jsonl", "--key-field", "video_id")
        await until(settled, stage)
        faults = differences("run", runs(data), FIRST_RUNS)
        faults += differences("dead letter", await dead_letters(bus), [MALFORMED, EXHAUSTED])
        if faults:
            return faults

        heading("Nothing was dropped: the two that could not be handled are dead letters")
        await unibus("dlq", "list", UPLOADED, "moderation")
        await unibus("dlq", "list", APPROVED, "encoder")

        heading("Install the missing codec, and redrive: only the encoder sees drone again")
        (data / "av1.codec").touch()
        await unibus("dlq", "redrive", APPROVED, "encoder")
        await until(redriven, stage)
        heading("Stop the workers")

    heading("Outcome")
    history, dead = runs(data), await dead_letters(bus)
    for group in GROUPS:
        done = sorted(run[1] for run in history if run[0] == group and run[3] == "done")
        failed = Counter(run[1] for run in history if run[0] == group and run[3] == "failed")
        parts = [f"handled {', '.join(done) or 'nothing'}"]
        parts += [f"{video} failed {times} times" for video, times in sorted(failed.items())]
        parts += [f"{each[1]} is a dead letter" for each in dead if each[0] == group]
        print(f"{group:>10}: {'; '.join(parts)}")
    faults = differences("run", history, [*FIRST_RUNS, REDRIVEN])
    return faults + differences("dead letter", dead, [MALFORMED])


async def perform(stage: Processes | OneProcess, data: Path) -> list[str]:
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    async with Bus() as bus:
        try:
            return await play(bus, stage, data)
        finally:
            await asyncio.gather(*map(bus.delete_topic, (UPLOADED, APPROVED)))


@contextlib.contextmanager
def broker(backend: str, folder: Path) -> Iterator[str]:
    if backend in ("memory", "sqlite"):
        yield "memory://demo" if backend == "memory" else f"sqlite:///{folder}/bus.db"
        return
    heading(f"Get a broker: {'moto, an emulator of SQS and SNS' if backend == 'sqs' else backend}")
    with localbrokers.provide(backend) as url:
        if backend == "sqs" and "endpoint=" in url:
            os.environ.update(localbrokers.AWS_ENV)
        yield url


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", nargs="?", default="sqlite", type=str.lower, choices=BACKENDS)
    parser.add_argument(
        "--under",
        default="",
        metavar="COMMAND",
        help="start every unibus process through this, such as opentelemetry-instrument",
    )
    parser.add_argument("--example", type=Path, default=EXAMPLE, help="a changed copy to run")
    options = parser.parse_args()
    backend = options.backend
    stage = OneProcess() if backend == "memory" else Processes(shlex.split(options.under))
    # The settings of a real deployment must not reach the demo.
    for name in list(os.environ):
        if name.startswith("UNIBUS_") and not name.startswith(("UNIBUS_TEST_", "UNIBUS_BROKERS_")):
            del os.environ[name]
    try:
        with tempfile.TemporaryDirectory() as folder, broker(backend, Path(folder)) as url:
            namespace = f"demo-{uuid.uuid4().hex[:8]}"
            os.environ.update(UNIBUS_URL=url, UNIBUS_NAMESPACE=namespace, VIDEO_DATA=folder)
            with contextlib.chdir(options.example):
                faults = asyncio.run(perform(stage, Path(folder)))
    except (Failed, UnibusError, OSError, localbrokers.Unavailable) as error:
        faults = [str(error)]
    except (KeyboardInterrupt, asyncio.CancelledError):
        return 130
    if faults:
        print(f"\nThe demo FAILED on {backend}:", *faults, sep="\n  ", file=sys.stderr)
        return 1
    print(f"\nThe demo passed on {backend}: every upload is accounted for.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
