"""The answers of `Bus.health` and `Bus.groups`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime


@dataclass(frozen=True)
class Health:
    """`reasons` has an entry for "connection", and for each "topic/group", that is not well.

    `warnings` is keyed alike, or by a topic. It has what deserves a look and is no reason to
    restart, so it does not change `ok`.
    """

    reasons: Mapping[str, str] = field(default_factory=dict)
    warnings: Mapping[str, str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        return not self.reasons

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True)
class WorkerInfo:
    """A process that runs a group, as it last described itself."""

    id: str
    host: str
    pid: int
    version: str
    """Of unibus."""
    health: Health
    """What its `health()` says of this group, its topic and the connection."""
    throughput: float | None = None
    """Messages of this group that it finished in a second, between its last two heartbeats."""


@dataclass(frozen=True)
class ScheduleInfo:
    when: str
    tz: str
    last: datetime | None
    """The latest tick that has succeeded or become a dead letter."""
    next: datetime | None
    """None while it is paused or has no worker."""


@dataclass(frozen=True)
class GroupInfo:
    topic: str
    group: str
    paused: bool = False
    workers: tuple[WorkerInfo, ...] | None = None
    """The live ones, or None if the namespace has no shared state to tell."""
    schedule: ScheduleInfo | None = None
