"""The broker's refusals as unibus errors."""

import re
from dataclasses import dataclass

import aiormq

from unibus.driver import (
    AccessDenied,
    BrokerError,
    Busy,
    Disconnected,
    NotFound,
    PublishRefused,
    UnibusError,
)

_INEQUIVALENT = re.compile(r"inequivalent arg '([^']+)'")
_TOO_LARGE = re.compile(r"message size \d+ is larger than (?:configured )?max size (\d+)")


class Nacked(BrokerError):
    """A queue did not take a message. Others may have."""


@dataclass
class Peer:
    """What is known about one connection, for its errors."""

    address: str
    alarm: str = "low on memory or disk"

    def __str__(self) -> str:
        return f"RabbitMQ at {self.address}"

    def blocked(self) -> str:
        return f"{self} has raised an alarm ({self.alarm}) and blocks publishers."


def translate(error: BaseException | None, peer: Peer) -> UnibusError:
    text = str(error or "") or "the connection is closed"
    if isinstance(error, aiormq.PublishError) and error.message:
        return NotFound(f'{peer} has no queue "{error.message.routing_key}".')
    if isinstance(error, aiormq.DeliveryError):
        return Nacked(f"{peer} did not confirm: a queue is full or has no leader.")
    if isinstance(error, aiormq.ChannelNotFoundEntity):
        # The same code answers for a queue that exists but is not running.
        missing = re.search(r"NOT_FOUND - no (queue|exchange)", text)
        return (NotFound if missing else Busy)(f"{peer}: {text}")
    # A node that has just started takes connections before its streams' replicas run.
    if isinstance(error, aiormq.ChannelLockedResource) or "not have a running replica" in text:
        return Busy(f"{peer}: {text}")
    if isinstance(error, aiormq.ChannelAccessRefused):
        return AccessDenied(f"{peer}: {text}")
    if text.endswith(": noproc"):
        text += " (the queue is not running)"
    # A close that the broker did not ask for has neither a code nor a text.
    if isinstance(error, aiormq.ChannelClosed) and any(error.args):
        return BrokerError(f"{peer}: {text}")
    if isinstance(error, ValueError | TypeError):
        return BrokerError(f"The client cannot send this to {peer}: {text}")
    return Disconnected(f"{peer}: {text}")


def translate_publish(error: BaseException | None, peer: Peer, size: int) -> UnibusError:
    """An oversize message closes the channel under its whole batch: blame only that one."""
    if (match := _TOO_LARGE.search(str(error))) and size > int(match[1]):
        return PublishRefused(
            f"The body has {size} bytes, and {peer} takes at most {match[1]}. "
            "Set the option max_message_bytes to the broker's max_message_size."
        )
    return translate(error, peer)


def differing_argument(error: UnibusError) -> str | None:
    """The setting over which the broker refused to declare something that exists."""
    match = _INEQUIVALENT.search(str(error))
    return match[1] if match else None


def refuses_argument(error: UnibusError, name: str) -> bool:
    """Whether the broker refused an argument because the queue's type does not have it."""
    return f"invalid arg '{name}'" in str(error)
