"""The entries of the shared state. They are stored data: docs/wire-format.md specifies them."""

import contextlib
import json
import time
from collections.abc import Mapping

from pydantic import BaseModel, ValidationError

from unibus._api.schedule import Schedule
from unibus._api.status import Health, ScheduleInfo, WorkerInfo
from unibus.driver import ConfigError, SharedState, digest

GROUP = "group/"
PAUSED = "paused/"
FILTER = "filter/"
PROVISIONAL = "provisional/"
SCHEDULE = "schedule/"
WORKER = SharedState.HEARTBEAT


class Interest(BaseModel):
    """Which of a topic's messages a worker wants. None stands for any."""

    route: list[str] | None = None
    where: dict[str, list[str]] | None = None
    types: list[str] | None = None
    ignores: list[str] = []
    """The types that it knows, and has no handler for."""

    @property
    def selective(self) -> bool:
        return not (self.route is None and self.where is None and self.types is None)

    def digest(self) -> str:
        return digest(json.dumps(self.model_dump(exclude_defaults=True), sort_keys=True))


class FilterRecord(BaseModel):
    """A filter that a group has had. The one with the highest rank is the newest."""

    wants: Interest = Interest()
    rank: int
    unused_since: float | None = None
    """When it was first seen to have no worker, in seconds since the epoch."""

    @staticmethod
    def key(label: str, digest: str) -> str:
        return f"{FILTER}{label}/{digest}"

    def text(self, **changes: object) -> str:
        return self.model_copy(update=changes).model_dump_json(exclude_defaults=True)


class ScheduleRecord(BaseModel):
    when: str | float
    tz: str
    since: float
    """When it got this line and this zone, in seconds since the epoch."""
    last_tick: float = 0.0


class Role(BaseModel):
    """A worker's part in one group."""

    wants: Interest = Interest()
    knows: list[str] = []
    """The digests of the other workers' filters that it respects."""
    demand: float | None = 0.0
    """Handler starts a second that it uses of the group's rate. None: all that it can get."""
    tenants: str = ""
    """With `per`, a sketch of how many of each tenant's messages reach it."""
    last_tick: float = 0.0


class Heartbeat(BaseModel):
    host: str
    pid: int
    version: str
    until: float = 0.0
    """When to take it for dead, in seconds since the epoch."""
    roles: dict[str, Role] = {}
    """By "topic/group"."""
    throughput: dict[str, float | None] = {}
    """By "topic/group", the messages finished in a second since its previous heartbeat."""
    reasons: dict[str, str] = {}
    warnings: dict[str, str] = {}

    def info(self, key: str, label: str) -> WorkerInfo:
        def about_group(texts: Mapping[str, str]) -> dict[str, str]:
            own = label, label.partition("/")[0], "connection"
            return {subject: text for subject, text in texts.items() if subject in own}

        health = Health(about_group(self.reasons), about_group(self.warnings))
        id, throughput = key.removeprefix(WORKER), self.throughput.get(label)
        return WorkerInfo(id, self.host, self.pid, self.version, health, throughput)


class Snapshot:
    """The state as it was read. An entry that this version cannot read is left alone."""

    def __init__(self, entries: Mapping[str, str] | None, before: "Snapshot | None" = None) -> None:
        self.declared = entries is not None
        self.whole = True
        """False if it was read without the heartbeats."""
        self.entries: dict[str, str] = dict(entries or {})
        self.workers: dict[str, Heartbeat] = {}
        self.filters: dict[str, dict[str, FilterRecord]] = {}
        """By "topic/group", and then by digest."""
        self.schedules: dict[str, ScheduleRecord] = {}
        for key, text in self.entries.items():
            with contextlib.suppress(ValidationError):
                if before and key in before.workers and before.entries[key] == text:
                    self.workers[key] = before.workers[key]
                elif key.startswith(WORKER):
                    self.workers[key] = Heartbeat.model_validate_json(text)
                elif key.startswith(FILTER):
                    label, _, name = key.removeprefix(FILTER).rpartition("/")
                    record = FilterRecord.model_validate_json(text)
                    self.filters.setdefault(label, {})[name] = record
                elif key.startswith(SCHEDULE):
                    self.schedules[key[len(SCHEDULE) :]] = ScheduleRecord.model_validate_json(text)

    def last_tick(self, label: str) -> float:
        """The latest finished tick that a schedule's record or any heartbeat tells of, or 0."""
        told = [self.schedules.get(label), *(w.roles.get(label) for w in self.workers.values())]
        return max((each.last_tick for each in told if each), default=0.0)

    def schedule(self, label: str) -> ScheduleInfo | None:
        """None for a group that is no schedule, or whose zone this host lacks."""
        with contextlib.suppress(KeyError, ConfigError):
            record, last = self.schedules[label], self.last_tick(label)
            schedule = Schedule.checked(record.when, record.tz)
            ticking = self.live(label) and not self.paused(label)
            coming = schedule.local(schedule.after(time.time())) if ticking else None
            when = record.when if isinstance(record.when, str) else f"{record.when:.15g}s"
            return ScheduleInfo(when, record.tz, schedule.local(last) if last else None, coming)
        return None

    def newest_filter(self, label: str, wants: Interest) -> dict[str, str | None]:
        """The change that makes a filter its group's newest, if it is not."""
        records = dict(self.filters.get(label, {}))
        own = records.pop(wants.digest(), None)
        rank = max((record.rank for record in records.values()), default=0) + 1
        if own is not None and own.rank >= rank:
            return {}
        newest = FilterRecord(wants=wants, rank=rank)
        return {FilterRecord.key(label, wants.digest()): newest.text()}

    def groups(self) -> set[tuple[str, str]]:
        names = (key.split("/") for key in self.entries if key.startswith((GROUP, PAUSED)))
        return {(name[1], name[2]) for name in names if len(name) == 3}

    def paused(self, label: str) -> bool:
        return PAUSED + label in self.entries

    def silent(self) -> set[str]:
        """The groups of workers whose heartbeat has lapsed, and which never said goodbye."""
        return {label for w in self.workers.values() if w.until <= time.time() for label in w.roles}

    def live(self, label: str) -> dict[str, Heartbeat]:
        """A group's workers by key, as far as one read and their own clocks can tell."""
        now = time.time()
        return {k: w for k, w in self.workers.items() if w.until > now and label in w.roles}
