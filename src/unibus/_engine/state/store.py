"""Reading and changing the shared state, and doing without it."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import TypeAlias, TypeVar

from unibus._api.status import GroupInfo
from unibus._codec import wire
from unibus._engine.connection.connection import Connection
from unibus._engine.state.entries import GROUP, PAUSED, WORKER, Interest, Snapshot
from unibus._util.logs import log
from unibus._util.text import suggest
from unibus.driver import GroupSpec, SharedState, Tasks, cancel_and_wait
from unibus.errors import AccessDenied, ConfigError, NotFound, UnibusError, Unsupported

T = TypeVar("T")

Changes: TypeAlias = Mapping[str, str | None]
Enough: TypeAlias = Callable[[Snapshot], bool] | None

_EXCHANGE_TIMEOUT = 20.0
_ENROL_PATIENCE = 2.0


class StateStore:
    """One open bus's way to the shared state. It does nothing until it is asked."""

    def __init__(self, connection: Connection) -> None:
        self.port = connection.transport.shared_state
        self.snapshot = Snapshot(None)
        self.whole = self.snapshot
        """The latest that has the heartbeats."""
        self.read_at = -math.inf
        """When the exchange that gave `snapshot` began, by `time.monotonic`."""
        self.on_read: Callable[[], None] = lambda: None
        self._connection = connection
        self._config = connection.backend.config
        self._lock = asyncio.Lock()
        self.new_topics: set[str] = set()
        """Those that had no group until this bus listed one."""
        self._unlisted: set[str] = set()
        self._enrolling = Tasks()

    async def exchange(
        self, changes: Callable[[], Changes] = dict, enough: Enough = None
    ) -> Snapshot:
        """Try once to write, and read. `changes` is asked once earlier exchanges have ended.

        With `enough`, the heartbeats are read only if it refuses a snapshot without them. Raises
        `Unsupported` if this deployment cannot have the state.
        """
        async with self._lock:
            return await self._exchange(changes(), enough)

    async def _exchange(self, changes: Changes, enough: Enough = None) -> Snapshot:
        port, once, began = self._require_port(), self._connection.once, time.monotonic()
        port.whole = enough is None
        attempt = functools.partial(once, lambda: port.exchange(changes), _EXCHANGE_TIMEOUT)
        entries = None
        try:
            try:
                entries = await attempt()
            except NotFound:
                if self._config.provision and any(text is not None for text in changes.values()):
                    await once(port.declare)
                    entries = await attempt()
        except (AccessDenied, ConfigError, Unsupported) as error:
            raise self._lacking(str(error)) from None
        if enough and entries is not None:
            snapshot = Snapshot({k: v for k, v in entries.items() if not k.startswith(WORKER)})
            snapshot.whole = False
            if not enough(snapshot):
                return await self._exchange({})
        else:
            snapshot = self.whole = Snapshot(entries, self.whole)
        self.snapshot, self.read_at = snapshot, began
        self.on_read()
        if entries is None and not self._config.provision:
            raise self._lacking("It has not been declared, and provisioning is off.")
        return self.snapshot

    def no_port(self) -> Unsupported:
        name = self._connection.backend.adapter.name
        return Unsupported(f"the namespace's shared state, which the {name} adapter lacks.")

    def _require_port(self) -> SharedState:
        if self.port is None:
            raise self.no_port()
        return self.port

    def _lacking(self, reason: str) -> Unsupported:
        plan = " and the ".join(f'{r.kind} "{r.name}"' for r in self._require_port().plan())
        remedy = (
            f' It is the {plan}: "unibus declare" creates it, and with --plan --json lists its '
            "settings. This account must be allowed to read and write it."
        )
        return Unsupported(f"the namespace's shared state. {reason}{remedy if plan else ''}")

    async def _insist(self, feature: str, call: Callable[[], Awaitable[T]]) -> T:
        """Make a call for a user, riding out an outage."""
        try:
            return await self._connection.call(call)
        except Unsupported as error:
            raise needs_state(feature, error) from None

    # Listing groups

    async def enrol(self, labels: Iterable[str]) -> None:
        """List groups that were just declared. A start hardly waits for this, and never fails."""
        self._unlisted.update(labels)
        if self._unlisted and self.port is not None:
            task = self._enrolling.spawn(self._enrol_quietly())
            await asyncio.wait([task], timeout=_ENROL_PATIENCE)

    async def _enrol_quietly(self) -> None:
        try:
            await self.finish_enrolling()
        except UnibusError as error:
            log.debug("The groups are not listed yet. %s", error)  # Their workers will.

    async def finish_enrolling(self) -> None:
        """Try once to list what `enrol` has not."""
        async with self._lock:
            if labels := set(self._unlisted):
                # Read first: on some brokers every write of such a key is kept for good.
                entries = (await self._exchange({})).entries
                if new := {GROUP + n: "{}" for n in labels if GROUP + n not in entries}:
                    await self._exchange(new)
                    listed = {key.rpartition("/")[0] for key in entries}
                    topics = {label.partition("/")[0] for label in labels}
                    self.new_topics |= {topic for topic in topics if GROUP + topic not in listed}
                self._unlisted -= labels

    async def close(self) -> None:
        if tasks := list(self._enrolling):
            try:
                await asyncio.wait(tasks, timeout=_ENROL_PATIENCE)
            finally:
                await cancel_and_wait(tasks)

    async def directory(self) -> dict[str, list[GroupInfo]]:
        """Each topic that can be found, with its groups, in order."""
        snapshot, named = Snapshot(None), None
        if (port := self.port) is not None:
            with contextlib.suppress(AccessDenied):
                named = await self._connection.call(port.topics)
        try:
            snapshot = await self._insist("Listing groups", self.exchange)
        except Unsupported:
            if named is None:
                raise
        names = snapshot.groups() | {(t, g) for t, groups in (named or {}).items() for g in groups}
        found: dict[str, list[GroupInfo]] = {topic: [] for topic in named or ()}
        for topic, group in sorted(names):
            label = f"{topic}/{group}"
            workers = tuple(w.info(key, label) for key, w in sorted(snapshot.live(label).items()))
            known = workers if snapshot.declared else None
            info = GroupInfo(topic, group, snapshot.paused(label), known, snapshot.schedule(label))
            found.setdefault(topic, []).append(info)
        return dict(sorted(found.items()))

    @contextlib.asynccontextmanager
    async def naming(self, topic: str, group: str | None = None) -> AsyncIterator[None]:
        """A wrong name in this block gets the same words on every backend, and the nearest name."""
        try:
            yield
        except NotFound as error:
            raise await self._explain(error, topic, group) from None

    async def _explain(self, error: NotFound, topic: str, group: str | None) -> NotFound:
        try:
            directory = await self.directory()
        except UnibusError:
            return error
        groups = [info.group for info in directory.get(topic, ())]
        if group in groups or (group is None and topic in directory):
            return error  # It is known, so the adapter's word on what is missing says more.
        hint = suggest(group or topic, directory if group is None else groups)
        if group is None:
            return NotFound(f"{error}{hint if hint.endswith('?') else ''}")
        if self._config.resource(topic, group):
            return error
        text = f'There is no group "{group}" on the topic "{topic}".{hint if groups else ""}'
        off = ' Provisioning is off: run "unibus declare".' * (not self._config.provision)
        return NotFound(text + off)

    # Changing

    async def set_paused(self, group: GroupSpec, paused: bool) -> None:
        label = f"{group.topic.name}/{group.name}"
        value = f'{{"since":"{wire.format_time(time.time())}"}}' if paused else None
        feature = f"{'Pausing' if paused else 'Resuming'} {label}"
        await self._insist(feature, lambda: self.exchange(lambda: {PAUSED + label: value}))

    async def make_newest(self, filters: Mapping[str, Interest]) -> None:
        """Have these count as their groups' newest filters, as after a rollback."""
        async with self._lock:
            snapshot, changes = await self._exchange({}), dict[str, str | None]()
            for label, wants in filters.items():
                changes |= snapshot.newest_filter(label, wants)
            if changes:
                await self._exchange(changes)

    async def forget(self, topic: str, group: str | None) -> None:
        """Remove the entries of a group or a topic, and with the last of them the state itself."""

        def doomed(label: str) -> bool:
            return f"{label}/".startswith(f"{topic}/{group}/" if group else f"{topic}/")

        async def remove() -> None:
            async with self._lock:
                self._unlisted = {label for label in self._unlisted if not doomed(label)}
                snapshot = await self._exchange({})
                lasting = [key for key in snapshot.entries if not key.startswith(WORKER)]
                if keys := [key for key in lasting if doomed(key.partition("/")[2])]:
                    snapshot = await self._exchange(dict.fromkeys(keys))
                empty = all(key.startswith(WORKER) for key in snapshot.entries)
                # Whatever another process has just listed, its workers will list again.
                if empty and self._config.provision:  # Also what a cut-off declaration left.
                    await self._connection.once(self._require_port().delete)
                    self.snapshot = self.whole = Snapshot(None)

        with contextlib.suppress(Unsupported, AccessDenied):
            await self._connection.call(remove)


def needs_state(feature: str, error: Unsupported) -> Unsupported:
    """What `StateStore.exchange` raised, as a sentence about what was asked for."""
    return Unsupported(f"{feature} needs {error}")
