"""The adapter is driven through the port here, with a clock that a test can move."""

import contextlib
import sqlite3
import time

import pytest

from support.rig import Rig
from unibus.driver import Clock, GroupSpec, TableTransport, TopicSpec


class MovableClock(Clock):
    ahead = 0.0

    def now(self):
        return time.time() + self.ahead


class FileRig(Rig):
    """Adds a look into the file."""

    def __init__(self, path):
        options = {"synchronous": "normal", "history_bytes": 0}
        super().__init__(f"sqlite:///{path}", "test", clock=MovableClock(), **options)
        self.path = path

    async def group(self, transport, name="g", topic="t", **settings):
        group = GroupSpec(await transport.declare_topic(TopicSpec(topic, **settings)), name)
        await transport.declare_group(group)
        return group

    def sql(self, statement, *values):
        with contextlib.closing(sqlite3.connect(self.path, isolation_level=None)) as db:
            return db.execute(statement, values).fetchall()

    def rows(self, *tables):
        return sum(self.sql(f"SELECT count(*) FROM unibus_{table}")[0][0] for table in tables)


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    monkeypatch.setattr(TableTransport, "sweep_interval", 0.05)
    async with FileRig(tmp_path / "bus.db") as rig:
        yield rig
