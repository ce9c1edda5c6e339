"""`old` and `new` are one service, run by each release and by today's code."""

import asyncio
import contextlib
import json
from subprocess import PIPE
from types import SimpleNamespace

import pytest

from release import service
from support import released
from unibus import Bus, NotFound


class Remote:
    """Calls the methods of a `Service` in another process."""

    def __init__(self, process):
        self._process = process

    def __getattr__(self, method):
        async def call(*arguments, **options):
            self._process.stdin.write(json.dumps([method, arguments, options]).encode() + b"\n")
            answer = await self._process.stdout.readline()
            assert answer, f"The release failed in {method}(). See its standard error."
            return json.loads(answer)

        return call


class Journal:
    def __init__(self, path):
        self.path = path
        path.touch()

    def __call__(self, **wanted):
        """The lines that have these values, oldest first."""
        *lines, _unfinished = self.path.read_text().split("\n")
        entries = map(json.loads, lines)
        return [SimpleNamespace(**entry) for entry in entries if wanted.items() <= entry.items()]

    def done(self, **wanted):
        return [line.name for line in self(event="done", **wanted)]


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")


@pytest.fixture
async def broker(url, namespace):
    """The arguments of `Service.open` for this backend. The topics are deleted afterwards."""
    yield {"url": url, "namespace": namespace}
    async with Bus(url, namespace=namespace) as bus:
        for topic in service.TOPICS:
            with contextlib.suppress(NotFound):
                await bus.delete_topic(topic)


@pytest.fixture(params=released.COMMITS)
def commit(request):
    return request.param


# Both depend on `broker`, so that they have stopped before its topics go.
@pytest.fixture
async def old(broker, journal, commit):
    pipes = {"stdin": PIPE, "stdout": PIPE, "limit": 2**20}
    process = await released.start(
        service.__file__, "released", journal.path, commit=commit, **pipes
    )
    yield Remote(process)
    process.stdin.close()
    try:
        assert await asyncio.wait_for(process.wait(), 60) == 0
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


@pytest.fixture
async def new(broker, journal):
    current = service.Service("current", journal.path)
    yield current
    await current.close()
