"""The broker's refusals and the client's exceptions, as unibus errors."""

import asyncio
import logging
import re
from contextvars import ContextVar
from dataclasses import dataclass

import aiormq

from unibus.driver import UnibusError
from unibus.errors import AccessDenied, BrokerError, Busy, Disconnected, NotFound, PublishRefused

_TOO_LARGE = re.compile(r"message size \d+ is larger than (?:configured )?max size (\d+)")

_peer: "ContextVar[Peer | None]" = ContextVar("unibus_rabbitmq_peer", default=None)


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
    match = re.search(r"inequivalent arg '([^']+)'", str(error))
    return match[1] if match else None


def refuses_argument(error: UnibusError, name: str) -> bool:
    """Whether the broker refused an argument because the queue's type does not have it."""
    return f"invalid arg '{name}'" in str(error)


def keeps_log_record(record: logging.LogRecord) -> bool:
    """The client logs each failure that it also raises, and at debug level whole messages."""
    # The tasks of our connections inherit `_peer`, and those of the application's own do not.
    if (peer := _peer.get()) is None:
        return True
    # The client tells the kind of an alarm to its log alone.
    if "blocked by" in str(record.msg) and isinstance(record.args, tuple) and record.args:
        peer.alarm = str(record.args[-1])
    return False


class translating:
    """Wrap every use of the client: its exceptions are translated, and its log is kept quiet."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    def __enter__(self) -> "translating":
        task = asyncio.current_task()
        assert task is not None
        self._task, self._cancellations = task, task.cancelling()
        self._token = _peer.set(self._peer)
        return self

    @property
    def cancelled(self) -> bool:
        """Whether the task was cancelled within the block.

        The client reports some lost connections as a cancellation, and can replace a real
        cancellation with the reason for a close.
        """
        return self._task.cancelling() > self._cancellations

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _peer.reset(self._token)
        if error is None or not isinstance(error, Exception | asyncio.CancelledError):
            return
        if self.cancelled:
            if not isinstance(error, asyncio.CancelledError):
                raise asyncio.CancelledError from None
        elif not isinstance(error, UnibusError):
            raise translate(error, self._peer) from None
