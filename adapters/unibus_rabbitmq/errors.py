"""The client's exceptions as unibus errors, and its log kept quiet."""

from __future__ import annotations

import asyncio
import logging
import re
import ssl
from contextvars import ContextVar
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
_TLS_REJECTIONS = ("CERTIFICATE", "UNKNOWN_CA", "HANDSHAKE_FAILURE")


class Nacked(BrokerError):
    """A queue did not take a message. Others may have."""


@dataclass
class Peer:
    """What is known about one connection, for its errors."""

    address: str
    alarm: str = "low on memory or disk"

    def blocked(self) -> str:
        return (
            f"RabbitMQ at {self.address} has raised an alarm ({self.alarm}) and blocks publishers."
        )


_peer: ContextVar[Peer | None] = ContextVar("unibus_rabbitmq_peer", default=None)


def _not_ours(record: logging.LogRecord) -> bool:
    """Drop the client's records about our connections, whose tasks inherit `_peer`.

    It logs each failure that it also raises, and at debug level whole messages.
    """
    if (peer := _peer.get()) is None:
        return True
    # The client tells the kind of an alarm to its log alone.
    if "blocked by" in str(record.msg) and isinstance(record.args, tuple) and record.args:
        peer.alarm = str(record.args[-1])
    return False


for _name in ("aiormq.connection", "aiormq.channel"):
    logging.getLogger(_name).addFilter(_not_ours)


class translating:
    """Wrap every use of the client."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer

    def __enter__(self) -> translating:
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


def translate(error: BaseException | None, peer: Peer) -> UnibusError:
    text = str(error or "") or "the connection is closed"
    where = f"RabbitMQ at {peer.address}"
    if isinstance(error, aiormq.PublishError):
        return NotFound(f'{where} has no queue "{error.args[1]}".')
    if isinstance(error, aiormq.DeliveryError):
        return Nacked(f"{where} did not confirm: a queue is full or has no leader.")
    if isinstance(error, aiormq.ChannelNotFoundEntity):
        # The same code answers for a queue that exists but is not running.
        missing = re.search(r"NOT_FOUND - no (queue|exchange)", text)
        return (NotFound if missing else Busy)(f"{where}: {text}")
    # A node that has just started takes connections before its streams' replicas run.
    if isinstance(error, aiormq.ChannelLockedResource) or "not have a running replica" in text:
        return Busy(f"{where}: {text}")
    if isinstance(error, aiormq.ChannelAccessRefused):
        return AccessDenied(f"{where}: {text}")
    if isinstance(error, aiormq.ChannelClosed) and any(error.args):
        return BrokerError(f"{where}: {text}")
    if isinstance(error, ValueError | TypeError):
        return BrokerError(f"The client cannot send this to {where}: {text}")
    return Disconnected(f"{where}: {text}")


def translate_connect(error: BaseException, peer: Peer, user: str, reply: str) -> UnibusError:
    """`reply` is the text with which the broker ended the handshake, if it did."""
    where = f"RabbitMQ at {peer.address}"
    if isinstance(error, aiormq.ProbableAuthenticationError):
        return AccessDenied(f"{where} rejected the credentials of {user}.")
    if isinstance(error, aiormq.AuthenticationError):
        return AccessDenied(f"{where} only offers {error.args[0]} logins. Check the option auth.")
    if reply.startswith("NOT_ALLOWED") and "limit" not in reply.rpartition("'")[2]:
        return AccessDenied(f"{where} does not admit {user}: {reply}")
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return AccessDenied(
                f"The certificate of {where} is not trusted: {cause.verify_message} "
                "(the option tls_ca names a private CA)."
            )
        if isinstance(cause, ssl.SSLError) and any(word in str(cause) for word in _TLS_REJECTIONS):
            return AccessDenied(
                f"{where} rejected the TLS handshake ({cause.reason}). Check tls_cert and tls_key."
            )
        cause = cause.__cause__
    if isinstance(error, TimeoutError):
        return Disconnected(f"{where} does not answer.")
    return Disconnected(f"{where}: {reply or str(error) or 'the connection was closed'}")


def translate_publish(error: BaseException | None, peer: Peer, size: int) -> UnibusError:
    """An oversize message closes the channel under its whole batch: blame only that one."""
    if (match := _TOO_LARGE.search(str(error))) and size > int(match[1]):
        return PublishRefused(
            f"The body has {size} bytes, and RabbitMQ at {peer.address} takes at most {match[1]}. "
            "Set the option max_message_bytes to the broker's max_message_size."
        )
    return translate(error, peer)


def differing_argument(error: UnibusError) -> str | None:
    """The setting over which the broker refused to declare something that exists."""
    match = _INEQUIVALENT.search(str(error))
    return match[1] if match else None
