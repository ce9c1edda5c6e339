"""The options of a kafka:// URL."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Literal

from pydantic import Field, SecretStr, field_validator

from unibus.driver import TlsOptions

DEFAULT_PORT = 9092
MAX_MESSAGE_BYTES = 2**20


class KafkaOptions(TlsOptions):
    """See docs/backends/kafka.md."""

    sasl: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] | None = None
    username: str | None = None
    password: SecretStr | None = None
    token: SecretStr | None = None
    token_file: Path | None = None
    token_provider: Callable[[], Awaitable[str]] | None = None

    replicas: int | None = Field(default=None, ge=1, le=32_767)
    max_message_bytes: int = Field(default=MAX_MESSAGE_BYTES, ge=2**16, le=2**29)
    max_copy_bytes: int = Field(default=8 * 2**20, ge=2**16, le=2**30)
    drain: float = Field(default=10.0, ge=0, le=86_400)

    @field_validator("sasl", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.upper() if isinstance(value, str) else value
