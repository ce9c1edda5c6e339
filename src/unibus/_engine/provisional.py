"""A topic that a subscriber's string has created fixes no settings, until it has had a message.

The `Topic` that its owner declares later then takes its place, with its groups.
"""

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any

from unibus._engine.connection.connection import Connection
from unibus._engine.connection.topology import Topology
from unibus._engine.groups import Groups
from unibus._engine.state.entries import PROVISIONAL
from unibus._engine.state.lock import Lock
from unibus._engine.state.store import StateStore
from unibus.driver import GroupSpec, TopicSpec, UnibusError


@dataclass
class Provisional:
    connection: Connection
    topology: Topology
    state: StateStore
    groups: Groups

    async def mark(self, name: str) -> None:
        if self.groups.listed and len(self.connection.brokers) == 1:
            with contextlib.suppress(UnibusError):  # Its settings then stand.
                await self.state.exchange(lambda: {PROVISIONAL + name: "{}"})

    def unchanging(self, name: str) -> contextlib.AbstractAsyncContextManager[Any]:
        """Keeps a worker from restoring a topic in the middle of its replacement."""
        if PROVISIONAL + name in self.state.snapshot.entries:
            return Lock(self.connection, self.state, (name, "")).held()
        return contextlib.nullcontext()

    async def replace(self, wanted: TopicSpec) -> bool:
        """Say whether the topic was provisional, and so is worth another look."""
        call, transport, name = self.connection.call, self.connection.transport, wanted.name
        with contextlib.suppress(UnibusError):
            await self.state.exchange()
        if not (self.groups.listed and PROVISIONAL + name in self.state.snapshot.entries):
            return False
        async with self.unchanging(name):
            if PROVISIONAL + name not in self.state.snapshot.entries:
                return True  # Another process of its owner has done it.
            names = sorted(group for topic, group in self.state.snapshot.groups() if topic == name)
            if (found := await call(partial(transport.describe, name))) is not None:
                counts = [await call(partial(transport.count_early, found))]
                for group in names:
                    stats = await call(partial(transport.stats, GroupSpec(found, group)))
                    counts += stats.counts().values()
                if any(counts):
                    return False
                await call(partial(transport.delete_topic, name))
            self.topology.forget(name)
            created = await call(partial(transport.declare_topic, wanted))
            await self.groups.declare(created, (), names)
            await call(lambda: self.state.exchange(lambda: {PROVISIONAL + name: None}))
        return True
