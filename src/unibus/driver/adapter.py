"""What an adapter says about itself before its client library is imported."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from unibus.driver.config import Config, Options


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """A backend's limits and features."""

    max_message_bytes: int
    """The broker's default limit on `Transport.measure`. The core keeps room for its metadata."""

    max_retention: float | None = None
    """Seconds that the broker can keep a message or a dead letter, if it has a ceiling."""

    max_lease: float | None = None
    """Seconds that a delivery can be held, if the broker has a ceiling."""

    persistent: bool = True
    """Messages outlive the process, and other processes can share them."""

    ordering: bool = True
    """Ordered topics."""

    keys_aside: Literal["in place", "journal"] | None = None
    """How a key of an ordered topic waits durably, with no other waiting for it.

    "in place": by `Receiver.set_aside`, with `Transport.keys_aside` and `amend`. "journal": the
    core copies its messages to a side queue, which needs a partition to have one owner at a time,
    and `Delivery.takeover`. With neither, it waits in the worker, and no dead letter holds it.
    """

    temporary_groups: bool = True
    """Groups that last only as long as their receiver."""

    priorities: bool = False
    """`Envelope.priority` is honoured."""

    replay: bool = False
    """`GroupSpec.start` is honoured, and the transport is `Rewindable`."""

    early_messages: bool = False
    """`TopicSpec.keeps_early` is honoured, with `count_early` and `hand_over`."""

    existing_resources: bool = False
    """`Config.resource` is honoured."""

    max_batch: int = 256
    """The most envelopes in one `send`, and deliveries in one `ack`, `release` or `extend`."""

    max_sends: int = 4
    """How many `send` calls for one destination may be under way at once."""

    ordered_batches: bool = False
    """Within one `send`, a key's envelopes are stored in order, and none after one that failed.

    Without it the core gives an ordered topic's `send` at most one envelope of each key.
    """

    min_batch: int = 1
    """A busy worker receives once it has room for this many, and a `send` starts beside another
    once this many wait. Raise it where each request costs money."""

    linger: float = 0.0
    """Seconds that an acknowledgement may wait for others, to share their request."""

    uncounted: frozenset[str] = frozenset()
    """The counts of `Stats` that the broker cannot give. The contract suite demands the others."""

    count_lag: float = 1.0
    """Seconds by which `Transport.stats` can be out of date."""

    browsing_hides: bool = False
    """A `Browser` hides entries from others, so commands and consoles take turns."""


@dataclass(frozen=True, kw_only=True)
class Hints:
    """What `unibus doctor` advises when a check fails. Each is a sentence or two."""

    reach: str = ""
    """When the broker cannot be reached."""
    login: str = "Check the credentials."
    rights: str = "Grant the right that the error names."
    storage: str | None = None
    """For a backend that is a file: when anything but a topic or a group is wrong."""


@dataclass(frozen=True)
class Service:
    """What spans and metrics say of the broker, by OpenTelemetry's messaging conventions."""

    system: str
    """`messaging.system`"""
    address: str | None = None
    """`server.address`"""
    port: int | None = None
    """`server.port`"""


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """The object that an entry point in the group `unibus.adapters` names.

    The entry point's name is the URL scheme. Its module must import without the client library.
    """

    name: str
    """The backend's name in errors and telemetry, such as "rabbitmq"."""

    transport: str
    """Where the `Transport` class is, as "module:Class". Imported when a bus opens."""

    capabilities: Capabilities

    options: type[Options] = Options
    """The model that checks the URL's query parameters and the `options` setting."""

    requirement: str | None = None
    """What to install when the client library is missing, such as "unibus[rabbitmq]"."""

    hints: Hints = field(default_factory=Hints)

    service: Callable[[Config, str | None], Service] | None = None
    """The service that takes a publish to a topic or, given None, that serves the groups.

    It does no I/O. The default is the adapter's name, with the first host of the URL.
    """
