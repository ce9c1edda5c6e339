"""The data that crosses the port. Stored data depends on its hashes, so those never change."""

import hashlib
import math
import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

DAY = 86_400.0
KEY_WINDOW = 256
"""How many unfinished messages of one partition a worker can hold, at the least."""
EARLY_BYTES = 64 * 2**20
"""How much of a topic's early messages to keep, where nothing else limits their size."""
EARLY_LOSS = "before the topic had a group, they outlived its retention or were beyond 64 MiB"
"""The reason, for `Notices.lost`."""


@dataclass(frozen=True)
class TopicSpec:
    """A topic. As a destination: one copy for each of its groups, or none if it has no group.

    Names of namespaces, topics and groups are dot-separated words of ASCII letters, digits, `_`
    and `-`, at most 200 characters each. Distinct names must never map to one resource.
    """

    name: str
    ordered: bool = False
    partitions: int = 8
    retention: float = 7 * DAY
    durable: bool = True
    """If false, a publish may be lost: use the broker's fastest path, if it has one.

    A send may then return before the broker has answered, and a group may miss what comes while
    it has no worker. What is sent to a group or a side queue is as durable as ever. Never ordered.
    """
    keeps_early: bool = field(default=False, compare=False, kw_only=True)
    """If `declare_topic` creates it, it keeps **early messages**: all until `hand_over`.

    That begins before anybody can publish. Past `EARLY_BYTES` the oldest may go. It is a request,
    and is not read back.
    """

    def shape(self) -> str:
        """What cannot change once the topic exists, in words."""
        return f"ordered={self.ordered}, partitions={self.partitions}, durable={self.durable}"

    def fits(self, other: "TopicSpec") -> bool:
        """Whether two definitions can be of one topic. Partitions matter only for order."""
        alike = self.ordered == other.ordered and self.durable == other.durable
        return alike and (self.partitions == other.partitions or not self.ordered)


@dataclass(frozen=True)
class GroupSpec:
    """A group. As a destination: that group alone, for retries and redrives."""

    topic: TopicSpec
    name: str
    lease: float = 30.0
    """Seconds that a dead worker's deliveries stay out of reach. It may change between runs."""
    dead_retention: float = math.inf
    """Seconds that side queues keep an entry. Infinite: until it is removed, or for the
    `max_retention` of a broker that has one, which the core then outlasts by renewing entries.

    `declare_group` lifts an existing group's limit if this is infinite and the broker allows it.
    It never shortens one. Elsewhere this can be an operator's default.
    """
    temporary: bool = False
    """The group begins with its one receiver and ends with it, leaving nothing behind.

    It has a unique name, is never declared, is never a destination and has no side queues.
    """
    start: float | None = None
    """With `Capabilities.replay`: where the group begins when it is first declared.

    Seconds since the epoch, or 0 for the oldest message kept. Later declarations ignore it.
    """
    prefetch_bytes: int = 32 * 2**20
    """About how many bytes of bodies a receiver may buffer that the core has not asked for.

    On an ordered topic, deliver no more of a partition while its unsettled deliveries have their
    share of this. The core cannot see to that, or one stuck key would stop every partition.
    """
    addressed: bool = field(default=False, kw_only=True)
    """It is temporary, and may be spared messages with a route that is not its name."""
    by_proxy: bool = field(default=False, compare=False, kw_only=True)
    """It is declared for another service, so its settings are guesses: change none that exist."""

    in_full: bool = field(default=False, compare=False, kw_only=True)
    """Declare all of its `plan`. Otherwise what only retries need may wait for the first."""

    @property
    def lifts_dead_retention(self) -> bool:
        """Whether declaring it removes an existing limit on its dead letters' age."""
        return self.dead_retention == math.inf and not self.by_proxy


@dataclass(frozen=True)
class SideQueue:
    """A queue of a group that is browsed and never consumed. Unordered on any topic.

    "dead" holds the dead letters. "trial" is nearly always empty: it holds the markers that say
    which redelivered messages are running, to find one that kills workers, and a migration's
    receipts. Both keep entries for the group's `dead_retention`, however often they are browsed.

    "aside" is the core's journal of keys that are set aside. Only an ordered group has it, where
    `Capabilities.keys_aside` is "journal". Its entries never expire, and a pass either has all
    that were there throughout it, or raises `Busy`.
    """

    group: GroupSpec
    kind: Literal["dead", "trial", "aside"] = "dead"


Destination: TypeAlias = TopicSpec | GroupSpec | SideQueue


def topic_of(destination: Destination) -> TopicSpec:
    """The topic that a destination is, or belongs to."""
    target = destination.group if isinstance(destination, SideQueue) else destination
    return target.topic if isinstance(target, GroupSpec) else target


@dataclass(slots=True)
class Envelope:
    """A message on its way to the broker."""

    body: bytes
    """Any bytes, or none. Other clients should see exactly these where the broker allows it."""

    headers: dict[str, str]
    """Must come back in `Delivery.headers` exactly as given, and must not be changed here.

    Names are printable ASCII of any length and case; values are any text. CloudEvents attributes
    are spelled `ce-id`, `ce-source`, ... and `content-type`: an adapter respells them as its
    broker's binding asks, and uses `fold_headers` for what its broker cannot carry.
    """

    token: str
    """Unique to this copy (ASCII letters, digits and `-`), and the same when it is sent again.

    This, never the message's id, is what a broker's own duplicate detection may see.
    """

    key: str | None = None
    """A copy of the header `ce-partitionkey`, for brokers that have a native key."""

    partition: int | None = None
    """Set if and only if the destination is an ordered topic, or a group of one."""

    not_before: float | None = None
    """When to deliver, in seconds since the epoch. Only for a group of an unordered topic.

    The wait is durable and holds up no other message. Deliver at most about a second late. An
    adapter with fixed tiers or a maximum may deliver early, and the core parks the remainder
    again, but a wait of a quarter of a second or more must be held for a real part of it.
    """

    route: str | None = None
    """A copy of the header `unibus-route`, for a routing key or a subject that others can use.

    Dot-separated words like a name, at most 128 characters. Every group gets the message whatever
    its route: the core filters.
    """

    priority: int = 0
    """With `Capabilities.priorities`: 0 to 9, and a higher one is delivered sooner."""

    to: str | None = None
    """The one temporary group that needs it, if that still exists. This is also its route."""


@dataclass(slots=True, eq=False)
class Delivery:
    """A message that this process holds."""

    body: bytes
    headers: dict[str, str]
    """As in `Envelope.headers`, without what the broker added.

    For another producer's message, translate what there is: CloudEvents attributes in the
    broker's spelling, the native content type, and a native key as `ce-partitionkey`. Values
    that are not text become text. Never raise because a message is odd.
    """

    count: int = 1
    """How often this copy has been handed to a worker, this time included.

    It must grow when a worker dies holding the message. It may grow on a release, or for
    messages that were merely near one that was held.
    """

    partition: int | None = None
    """The partition, on an ordered topic."""

    broker_id: str | None = None
    """An id that is the same on every redelivery and differs between messages, if there is one.

    Used when the message has no `ce-id`, so it may be left out when it has one.
    """

    handle: Any = None
    """The adapter's own, to settle the delivery with."""

    holds_back: bool = field(default=False, kw_only=True)
    """The broker keeps other messages back until this one is settled, so its batch will not wait.

    The core sees for itself when it holds a later message of the key, or a partition's window.
    """

    note: str = field(default="", kw_only=True)
    """What it was last set aside with, if it ever was."""

    takeover: bool = field(default=False, kw_only=True)
    """Another receiver may have had the partition since this one's previous delivery of it.

    The core then reads the journal. While that has anything of a partition, the owner leaves one
    delivery unacknowledged, so this may be false if the delivery is surely the message's first.
    """

    anchor: bool = field(default=False, init=False)
    """The core sets this on that delivery. It must not keep its partition here, or fill its share
    of `prefetch_bytes`: nothing runs for it, and a `recall` releases it at once."""

    lost: bool = field(default=False, init=False)
    recalled: bool = field(default=False, init=False)
    watcher: Callable[[], None] | None = field(default=None, init=False, repr=False)
    """The core's."""

    def lose(self) -> None:
        """Say that another worker may have this message now. Call it on the event loop.

        The core cancels its handler, and neither acknowledges nor releases it.
        """
        self.lost = True
        if self.watcher is not None:
            self.watcher()

    def recall(self) -> None:
        """Ask for this delivery back, as before a rebalance. Call it on the event loop.

        A running handler may finish and be acknowledged; otherwise it is released at once.
        """
        self.recalled = True
        if self.watcher is not None:
            self.watcher()


@dataclass(frozen=True)
class Stats:
    """A group's message counts. None where the broker cannot tell."""

    ready: int | None = None
    in_flight: int | None = None
    delayed: int | None = None
    dead: int | None = None
    oldest_age: float | None = field(default=None, compare=False)
    """Seconds since the oldest message that is due and unfinished was stored, or fell due.

    Where the broker shows only those that no worker holds, the oldest of those. 0 if none waits.
    """

    keys_aside: int = field(default=0, compare=False, kw_only=True)
    """How many keys are set aside and not yet due. Their messages count as `delayed`."""

    def counts(self) -> dict[str, int | None]:
        """The four counts by name."""
        return {name: getattr(self, name) for name in ("ready", "in_flight", "delayed", "dead")}


@dataclass(frozen=True)
class KeyAside:
    """A key whose first message has a note."""

    key: str
    """What the broker orders its messages by."""
    note: str
    messages: int | None
    """How many it has, the first included. None if the broker cannot tell."""


@dataclass(frozen=True)
class Resource:
    """Something on the broker that a topic or a group needs."""

    kind: str
    name: str
    purpose: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """All that another tool needs to create it, as JSON values under the broker's own names."""


def digest(*parts: str, length: int = 16) -> str:
    """Hex digits that tell names apart where a broker makes an adapter shorten or flatten them."""
    return hashlib.sha256("\0".join(parts).encode(errors="surrogatepass")).hexdigest()[:length]


def partition_for(key: str, partitions: int) -> int:
    """The partition of a key: murmur2 of its UTF-8, as Kafka's Java client computes it."""
    data = key.encode(errors="surrogateescape")
    mask, multiplier = 0xFFFFFFFF, 0x5BD1E995
    whole = len(data) & ~3
    state = 0x9747B28C ^ len(data)
    for (word,) in struct.iter_unpack("<I", data[:whole]):
        word = word * multiplier & mask
        word = (word ^ word >> 24) * multiplier & mask
        state = (state * multiplier & mask) ^ word
    if whole < len(data):
        state = (state ^ int.from_bytes(data[whole:], "little")) * multiplier & mask
    state = (state ^ state >> 13) * multiplier & mask
    return ((state ^ state >> 15) & 0x7FFFFFFF) % partitions
