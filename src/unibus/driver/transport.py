"""The methods that an adapter implements, and their duties.

Rules for all of them:

- They are called on one event loop and must not block it.
- The core gives every call but `receive` and `hand_over` a deadline, and cancels one that
  outlasts it. Cancellation must be prompt and must leave the object usable, or at least closable.
- They raise only `UnibusError`: `Disconnected` if the broker is unreachable, `Busy` if it
  declined for now, `NotFound` if a resource is missing, `AccessDenied` for credentials,
  permissions and certificates, and otherwise `BrokerError`. No message contains a secret.
- Failures are raised, not logged. The core logs them, sparingly, and tries again.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Protocol, TypeAlias, runtime_checkable

from unibus.driver.config import Config, Url
from unibus.driver.headers import headers_size
from unibus.driver.model import (
    Delivery,
    Destination,
    Envelope,
    GroupSpec,
    KeyAside,
    Resource,
    SideQueue,
    Stats,
    TopicSpec,
)
from unibus.errors import UnibusError, Unsupported


class Receiver(ABC):
    """One worker's hold on one group.

    One `receive`, one `ack` or `release`, and one `extend` may be under way at the same time. When
    any of them raises, the core gives up every delivery, closes the receiver, declares the group
    again and opens another. So ride out what does not cost ownership, such as a throttled request.

    On an ordered topic a key belongs to one receiver at a time, and its messages arrive in publish
    order, again from the first unacknowledged one after a release or a loss. Several of one key may
    be out at once: the core runs them in turn, each after the `ack` of the one before returned. A
    receiver has at most `window` unsettled deliveries of one partition, and a partition that is
    stuck must not keep the others from flowing.
    """

    lease: float | None = None
    """Seconds for which the broker surely leaves deliveries with a worker that has gone silent.

    If the core cannot `extend` for this long, it takes them for lost. None if there is no timer.
    """

    partition_window: int | None = None
    """How many deliveries of one partition can be out, if the group's format fixes that.

    It then takes the place of `window`.
    """

    @abstractmethod
    async def receive(self, limit: int) -> Sequence[Delivery]:
        """Wait for messages, and return between one and `limit` as soon as there are any.

        May return none after an idle while. Must notice within seconds, and raise, when the
        connection or the group's resources are gone. It is not called while the worker is full,
        which can last hours. It is cancelled only before `close`; `ack`, `release` and `extend`
        must still work then. What the adapter buffers is bounded by the window, and by the group's
        `prefetch_bytes`.
        """

    @abstractmethod
    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        """Tell the broker that these deliveries are finished.

        They come in any order of receipt. Skip one that is lost, and call `lose` on one that the
        broker would not take the acknowledgement for. The acknowledgement may still be on its way
        on return, provided that no later one of the same key can overtake it.
        """

    async def flush(self) -> None:  # noqa: B027
        """Return once every acknowledgement so far would survive this process's death.

        Needed only where `ack` returns before that. The core calls it for at-most-once groups,
        and for a message that has had its turn as a suspect.
        """

    @abstractmethod
    async def release(self, deliveries: Sequence[Delivery]) -> None:
        """Hand deliveries back unfinished, for any worker to get.

        The core releases after a `recall`, after another delivery of the same key was lost, after
        an error of its own, and before `close`. In the last case it is enough that they are back
        when `close` returns.
        """

    async def set_aside(self, deliveries: Sequence[Delivery], note: str, until: float) -> None:
        """Hand back all that is out of one key, and return once the first has the note durably.

        Nothing of the key is delivered before `until`, which is in seconds since the epoch and may
        be infinite, and no other key waits for it. Its first message then comes with the note, and
        with a `count` of 1. While the note lasts, retention removes none of the key's messages.

        Needed where `Capabilities.keys_aside` is "in place". It may run beside any other call.
        Call `lose` if the first is gone. All are still held as before after `PublishRefused`, if
        there is no room for now, and after `Unsupported`, if this group can never have notes.
        """
        raise NotImplementedError

    @abstractmethod
    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        """Restart the lease of these deliveries, and of any that the adapter has buffered.

        Called every third of `lease` while the core holds any. Call `lose` on those that are gone.
        """

    @abstractmethod
    async def close(self) -> None:
        """Flush acknowledgements, hand back whatever the core never saw, and stop every task.

        Prompt, even with a poll in progress or the broker gone. Also called after the transport
        has closed.
        """


class Browser(ABC):
    """One pass over a side queue. Its methods are called one at a time.

    Browsing takes nothing away, also if the process dies. Entries may be hidden from other
    browsers until `close`. A pass may be long and slow: hold no bodies in memory.
    """

    @abstractmethod
    async def next(self, limit: int) -> Sequence[Delivery]:
        """Return up to `limit` entries not yet seen in this pass, or none at its end.

        The pass covers every entry that was present when it began, and ends even if new ones
        keep arriving. It may include some of those.
        """

    @abstractmethod
    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        """Delete entries that the latest `next` returned, and return when that is confirmed."""

    @abstractmethod
    async def close(self) -> None:
        """End the pass. On return, every entry that was not removed is visible again."""


class SharedState(ABC):
    """Text by key, kept on the broker in resources that belong to the namespace.

    The rules of `Transport` apply. `exchange`, `declare` and `delete` are called one at a time.
    It connects on first use, so that a bus which only publishes pays nothing, and lets go of
    everything when its transport closes.
    """

    HEARTBEAT = "worker/"
    """A key that begins so is written again every few seconds, and may be dropped after five
    minutes without that. However often it is written, what is stored must stay bounded."""

    interval: float = 1.0
    """Seconds between a worker's exchanges."""

    write_interval: float = 1.0
    """Seconds between those of them that write."""

    whole: bool = True
    """Set before each exchange. If false, as for most of a fleet, it may leave out heartbeats."""

    @abstractmethod
    def plan(self) -> Sequence[Resource]:
        """List what `declare` creates. No I/O, not open."""

    @abstractmethod
    async def declare(self) -> None:
        """Create what is missing. Many processes may race.

        Raises `Unsupported`, saying why, if the options rule it out.
        """

    @abstractmethod
    async def delete(self) -> None:
        """Remove the resources. That there are none is no error."""

    @abstractmethod
    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        """Store the changes, if there are any, and return every entry. None removes a key.

        Keys are names joined by `/`. The last write of a key stands, and writers of different keys
        never undo each other. The result has these changes, and all that were stored more than a
        moment before the call. Raises `NotFound` if the resources are missing, and creates none.
        """

    async def topics(self) -> Mapping[str, Sequence[str]] | None:
        """The topics that the broker itself can name, each with its durable groups.

        This finds those that have no entry, so it must work without the state's resources. It may
        leave some out. None if the broker cannot be asked.
        """
        return None


class Transport(ABC):
    """A connection to one broker, for one namespace. Any methods may run at the same time."""

    max_message_bytes: int | None = None
    """Set this when the broker or the options give another limit than the capabilities."""

    lacks: Mapping[str, str] = MappingProxyType({})
    """Set at `open`: the flags of `Capabilities` that this server lacks, each with the reason."""

    shared_state: SharedState | None = None
    """Set in `__init__`, as to a `SideQueueState`. Pausing, `rate=` and listing groups need it."""

    def __init__(self, config: Config) -> None:
        """Raise `ConfigError` if the URL makes no sense for this backend. Open nothing."""
        self.config = config

    def check_bindings(self) -> None:
        """Refuse what `Config.resources` binds and the adapter would ignore. No I/O, not open.

        Override it if dead letters can be bound, as `Config.resource(topic, f"{group}/dead")`.
        """
        for target in self.config.resources:
            if target.count("/") == 2:
                raise Unsupported(
                    f'The setting resources binds the dead letters "{target}", which '
                    f"{self.config.url.scheme} does not support. Remove that binding."
                )

    @abstractmethod
    async def open(self) -> None:
        """Connect whatever is not connected, trying each host once, and leave the rest alone.

        The core calls it again, with backoff, after any `Disconnected`, and after `close`. Never
        two at once. A silent host gets a few seconds, not the whole call.
        """

    @abstractmethod
    async def close(self) -> None:
        """Drop every connection and stop every task and thread, within about a second.

        Calls in progress fail. Never raises, and is safe to repeat or to call after a failed open.
        """

    @abstractmethod
    async def check(self) -> None:
        """Prove with a cheap round trip that the broker answers; raise `Busy` under an alarm.

        Called every few seconds; if it keeps hanging, the core closes and opens the transport.
        Where requests are billed, report how the latest one ended while that is recent and good.
        """

    @abstractmethod
    async def describe(self, topic: str) -> TopicSpec | None:
        """Read a topic back from the broker as it was declared, or None if there is none."""

    @abstractmethod
    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        """Create what is missing, and return the topic as the broker has it.

        An existing topic stays as it is, and the core compares. Many processes may race.
        """

    @abstractmethod
    async def declare_group(self, group: GroupSpec) -> None:
        """Create what is missing of a group and its side queues. The topic has been declared.

        Once this has first returned, the group gets everything published to the topic, and nothing
        from before the call. Repeating it, or racing another process, loses nothing.
        """

    async def count_early(self, topic: TopicSpec) -> int | None:
        """About how many early messages a topic has. None if it keeps none, or no longer does."""
        return None

    async def hand_over(self, topic: TopicSpec, groups: Sequence[GroupSpec]) -> None:
        """Declare a topic's first groups with its early messages, and then keep those no longer.

        Each gets them ahead of later ones, or from its `start` if it has one. Called in place of
        `declare_group` while `count_early` is not None: so by processes that race, and again after
        a crash. If another has finished meanwhile, still declare the groups.
        """
        raise NotImplementedError

    async def update_topic(self, topic: TopicSpec) -> None:
        """Give an existing topic and its groups this retention and, if unordered, these partitions.

        Raises `Unsupported`, saying why and changing nothing, if the broker cannot.
        """
        raise Unsupported(f"The {self.config.url.scheme} adapter cannot change a topic.")

    @abstractmethod
    async def delete_group(self, topic: str, group: str) -> None:
        """Remove every resource and message of a group. One that does not exist is no error."""

    @abstractmethod
    async def delete_topic(self, topic: str) -> None:
        """Remove a topic with all its groups, also those that other processes declared."""

    @abstractmethod
    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        """List what declaring a topic, or a group without its topic, needs. No I/O, not open."""

    @abstractmethod
    async def send(
        self, destination: Destination, batch: Sequence[Envelope]
    ) -> Sequence[UnibusError | None]:
        """Store each envelope durably, and return a result for each once the broker has answered.

        None: confirmed. `PublishRefused` or `AccessDenied`: not stored, and final. `Busy`: not
        stored; the core sends it again. `NotFound`: not stored; the core declares and sends it
        again. `PublishUnknown`: perhaps stored, and final. Any other error: perhaps stored; the
        core sends it again. Raising gives that result to the whole batch. A send to a group or a
        side queue that is gone is never confirmed.
        """

    @abstractmethod
    async def receiver(self, group: GroupSpec, window: int) -> Receiver:
        """Join a group. `window` is how many deliveries the worker is willing to hold.

        On an ordered topic it is at least `KEY_WINDOW`.

        A temporary group gets everything published after this returns. If any other does not
        exist, this or the first `receive` raises `NotFound`.
        """

    @abstractmethod
    async def browse(self, side_queue: SideQueue) -> Browser:
        """Begin a pass over a side queue. Raises `NotFound` if the group does not exist."""

    @abstractmethod
    async def stats(self, group: GroupSpec) -> Stats:
        """Count a group's messages. Raises `NotFound` if the group does not exist."""

    async def keys_aside(self, group: GroupSpec) -> Sequence[KeyAside]:
        """List the keys that `Receiver.set_aside` has left a note on, due or not."""
        raise NotImplementedError

    async def amend(self, group: GroupSpec, old: KeyAside, note: str, until: float) -> bool:
        """Replace a key's note and its time, in one step with the check that may refuse that.

        False if its note is no longer the old one, or a worker has the message.
        """
        raise NotImplementedError

    async def advise(self, target: TopicSpec | GroupSpec) -> Sequence[str]:
        """What an operator should know or change about an existing topic or group.

        For `unibus doctor`. It may ask the broker, and changes nothing.
        """
        return ()

    def measure(self, envelope: Envelope) -> int:
        """An upper bound on the bytes that count against `max_message_bytes`.

        Override it if the wire format makes a message larger, to at most twice this.
        """
        return len(envelope.body) + headers_size(envelope.headers)


@runtime_checkable
class Rewindable(Protocol):
    """What a transport with `Capabilities.replay` also has."""

    async def rewind(self, group: GroupSpec, since: float) -> None:
        """Make a group get again every kept message that was stored at `since` or later.

        `since` is in seconds since the epoch, or 0 for the oldest. Nothing that the group is still
        owed may be skipped, no other group sees anything, and keys keep their order. Raises
        `NotFound` if there is no such group, `BrokerError` if its workers have to stop first, and
        `Unsupported`, saying what to set, if the messages asked for were not kept.
        """


Execute: TypeAlias = Callable[[str, Any], Any]
"""Runs a statement, with `?` for its values, in the application's transaction. Gives a cursor."""


class Transactional(ABC):
    """A second base of a transport whose broker is a database. These block, and need no `open`."""

    @abstractmethod
    def declare_within(self, execute: Execute, topic: TopicSpec, create: bool) -> TopicSpec | None:
        """As `declare_topic` or, without `create`, as `describe`. None if it is out of reach."""

    @abstractmethod
    def send_within(self, execute: Execute, topic: TopicSpec, envelope: Envelope) -> list[str]:
        """Store a message, and return the statements that wake workers after the commit."""


class BlobStore(ABC):
    """Keeps bodies that are too large for the broker. The rules of `Transport` apply.

    A name is "NAMESPACE/" and 32 hex digits, which the core has checked. It is written once.
    A store registers its class by URL scheme under the entry point group `unibus.blob_stores`.
    """

    def __init__(self, url: Url) -> None:
        """Raise `ConfigError` if the URL makes no sense for this store. Open nothing."""
        self.url = url

    @abstractmethod
    async def put(self, name: str, body: bytes) -> None:
        """Return once the body is durable, and whole for every reader."""

    @abstractmethod
    async def get(self, name: str, limit: int) -> bytes:
        """Return at most the first `limit` bytes.

        Raises `NotFound` only if the store itself is there and this blob is not.
        """

    async def renew(self, name: str) -> None:
        """Make a blob new to whatever expires blobs by age. Raises `NotFound` like `get`.

        This writes the same body again. Override it if the store refuses that, or can do better.
        """
        await self.put(name, await self.get(name, sys.maxsize))

    async def close(self) -> None:  # noqa: B027
        """Drop connections and stop threads."""
