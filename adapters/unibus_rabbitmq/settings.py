"""The options of an `amqp://` URL."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from unibus.driver import TlsOptions

MAX_MESSAGE_BYTES = 16 * 1024 * 1024
MAX_TTL = 10 * 365 * 86_400.0


class RabbitOptions(TlsOptions):
    auth: Literal["plain", "external"] = "plain"
    """With "external", the user is the one that the client certificate names."""

    replicas: int | None = Field(default=None, ge=1)
    """Of each new queue. By default the broker chooses: three, or every node if there are fewer."""

    max_message_bytes: int = Field(default=MAX_MESSAGE_BYTES, ge=64 * 1024, le=512 * 1024 * 1024)
    """The broker's `max_message_size`, which it does not tell its clients."""

    connection_name: str = Field(default="unibus", min_length=1)
    """What the broker's list of connections calls this process."""
