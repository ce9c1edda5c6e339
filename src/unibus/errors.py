"""Every error that unibus raises."""

from collections.abc import Sequence
from typing import Literal


class UnibusError(Exception):
    """Base of every error that unibus raises."""


class ConfigError(UnibusError, ValueError):
    """A setting, URL, name or declaration is wrong. Trying again cannot help."""


class Unsupported(UnibusError):
    """The backend cannot do what was asked."""


class TopicMismatch(UnibusError):
    """A `Topic` contradicts the one on the broker."""


class NotOpen(UnibusError, RuntimeError):
    """The bus is not open in this process and event loop."""


class BrokerError(UnibusError):
    """The broker failed an operation, or did not answer in time."""


class Disconnected(BrokerError):
    """The broker cannot be reached. What was on its way may or may not have arrived."""


class Busy(BrokerError):
    """The broker declined for now (throttling, an alarm, an election) and stored nothing."""


class NotFound(BrokerError):
    """The topic, the group or a broker resource behind them does not exist."""


class AccessDenied(BrokerError):
    """The broker rejected the credentials or a permission, or its certificate is not trusted."""


class PublishError(UnibusError):
    """A publish was not confirmed."""

    outcome: Literal["refused", "unknown"] = "unknown"


class PublishRefused(PublishError):
    """The message is certainly not stored."""

    outcome = "refused"


class PublishUnknown(PublishError):
    """The message may be stored. Publishing it again can deliver it twice."""


class InvalidMessage(PublishRefused, ValueError):
    """The payload, key, id or a header is not acceptable. Nothing was sent."""


class MessageTooLarge(InvalidMessage):
    """The message is over a size limit. Nothing was sent. `size` and `limit` are in bytes."""

    def __init__(self, message: str, size: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.size = size
        self.limit = limit


class PublishManyError(PublishError):
    """Some items of `publish_many` were not confirmed.

    `ids` and `errors` line up with the items; an accepted item's error is None.
    """

    def __init__(self, ids: Sequence[str], errors: Sequence[PublishError | None]) -> None:
        super().__init__(ids, errors)
        self.ids = list(ids)
        self.errors = list(errors)
        self.outcome = "unknown" if self.unknown else "refused"

    @property
    def accepted(self) -> list[str]:
        """Ids of the items that are stored."""
        return self._with(None)

    @property
    def refused(self) -> list[str]:
        """Ids of the items that are certainly not stored."""
        return self._with("refused")

    @property
    def unknown(self) -> list[str]:
        """Ids of the items that may be stored."""
        return self._with("unknown")

    def _with(self, outcome: str | None) -> list[str]:
        pairs = zip(self.ids, self.errors, strict=True)
        return [id for id, error in pairs if (error and error.outcome) == outcome]

    def __str__(self) -> str:
        failed = [(index, error) for index, error in enumerate(self.errors) if error]
        # An invalid item is the reason that the others were not sent.
        index, first = next((f for f in failed if isinstance(f[1], InvalidMessage)), failed[0])
        return (
            f"{len(self.accepted)} accepted, {len(self.refused)} refused and "
            f"{len(self.unknown)} unknown of {len(self.ids)} messages. Item {index}: {first}"
        )


UNSENDABLE = (InvalidMessage, TopicMismatch, ConfigError, Unsupported)
"""The refusals that unibus makes itself, because of the message or its topic."""
REFUSED = (*UNSENDABLE, PublishRefused, AccessDenied)
"""The results of a send that mean: not stored, and sending it again cannot help."""
NOT_STORED = (*REFUSED, Busy, NotFound)
FINAL = (*REFUSED, PublishUnknown)
"""The results after which a message is not sent again."""


class HandlerTimeout(UnibusError):
    """A handler ran past its `timeout` or `max_lease`. It costs the message one attempt."""


class RequestTimeout(UnibusError, TimeoutError):
    """No reply came in time. The request may still have been handled."""


class ResponderError(UnibusError):
    """The responder failed, or its reply is not what the caller asked for."""


class CodecUnavailable(UnibusError):
    """Raise this in a codec whose failure is temporary, as when a schema registry is down.

    A received message waits and spends no attempt. A publish raises `PublishRefused`.
    """


class Reject(UnibusError):
    """Raise this in a handler to send the message to the dead letters without a retry."""
