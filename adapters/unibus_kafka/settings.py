"""The options of a kafka:// URL."""

import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SecretStr, field_validator

from unibus.driver import Options, TlsOptions

DEFAULT_PORT = 9092
MAX_MESSAGE_BYTES = 2**20

FETCH_BYTES = 128 * 1024
"""Fetched from one partition at a time, unless a single batch is larger."""

FETCH_WAIT = 0.1
"""A partition that needs more records must wait for the fetch that is under way."""

_RESERVED = {
    "cleanup.policy": "compaction would drop messages",
    "delete.retention.ms": "it records whether the topic is ordered",
    "max.message.bytes": "use the option max_message_bytes",
    "retention.ms": "use the Topic's retention",
}


def _unreserved(settings: dict[str, str | int | float | bool]) -> dict[str, str]:
    for name in settings.keys() & _RESERVED.keys():
        raise ValueError(f"{name} cannot be set here: {_RESERVED[name]}")
    return {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in settings.items()
    }


_Settings = Annotated[dict[str, str | int | float | bool], AfterValidator(_unreserved)]
_Partitioner = Literal["murmur2", "crc32"]
_Replicas = Annotated[int, Field(ge=1, le=32_767)]


class TopicOptions(Options):
    """For one topic, in place of the bus's."""

    replicas: _Replicas | None = None
    settings: _Settings = Field(default_factory=dict)
    partitioner: _Partitioner | None = None


class KafkaOptions(TlsOptions):
    """See docs/backends/kafka.md."""

    sasl: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] | None = None
    username: str | None = None
    password: SecretStr | None = None
    token: SecretStr | None = None
    token_file: Path | None = None
    token_provider: Callable[[], Awaitable[str]] | None = None
    sasl_extensions: dict[str, str] = Field(default_factory=dict)

    compression: Literal["gzip", "snappy", "lz4", "zstd"] | None = None
    replicas: _Replicas | None = None
    topic_settings: _Settings = Field(default_factory=dict)
    topics: dict[str, TopicOptions] = Field(default_factory=dict)
    restricted: bool = False
    partitioner: _Partitioner = "murmur2"

    max_message_bytes: int = Field(default=MAX_MESSAGE_BYTES, ge=2**16, le=2**29)
    max_copy_bytes: int = Field(default=8 * 2**20, ge=2**16, le=2**30)
    drain: float = Field(default=10.0, ge=0, le=86_400)
    instance_id: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,199}$")

    @field_validator("sasl", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.upper() if isinstance(value, str) else value

    @field_validator("sasl_extensions", mode="before")
    @classmethod
    def _pairs(cls, value: object) -> object:
        if not isinstance(value, str) or value.startswith("{"):
            return value
        pairs = (pair.partition("=") for pair in value.split(",") if pair.strip())
        return {name.strip(): text.strip() for name, _, text in pairs}

    @field_validator("sasl_extensions")
    @classmethod
    def _legal(cls, extensions: dict[str, str]) -> dict[str, str]:
        for name, text in extensions.items():
            legal = re.fullmatch("[A-Za-z]+", name) and re.fullmatch("[ -~]+", text)
            if name == "auth" or not legal:
                raise ValueError('write NAME=VALUE in ASCII, with a name of letters but not "auth"')
        return extensions
