"""The URL and its options."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from unibus.driver import ConfigError, TlsOptions, Url
from unibus_sqs import limits

_REGION = re.compile(r"[a-z]+(-[a-z]+)+-[0-9]+")

_TagName = Annotated[str, Field(pattern=r"^[\w .:/=+@-]+$", max_length=128)]
_TagValue = Annotated[str, Field(pattern=r"^[\w .:/=+@-]*$", max_length=256)]


class AwsOptions(TlsOptions):
    """How to reach AWS. Credentials come from its credential chain."""

    endpoint: str | None = None
    """One address for every service, such as an emulator's."""

    profile: str | None = None
    """A profile of the AWS configuration files."""

    @field_validator("endpoint")
    @classmethod
    def _is_an_address(cls, endpoint: str | None) -> str | None:
        if endpoint is not None:
            parts = urlsplit(endpoint)
            if parts.scheme not in ("http", "https") or not parts.hostname or "@" in endpoint:
                raise ValueError("must be http://HOST[:PORT] or https://HOST[:PORT]")
        return endpoint

    @model_validator(mode="after")
    def _tls_can_work(self) -> Self:
        if self.tls_key_password:
            raise ValueError("boto3 cannot use tls_key_password; give it an unencrypted tls_key")
        wants_tls = self.tls or self.tls_ca or self.tls_cert
        if wants_tls and urlsplit(self.endpoint or "").scheme == "http":
            raise ValueError("the TLS options need an https:// endpoint")
        return self


class S3Options(AwsOptions):
    """Options of `s3://`."""

    region: str | None = Field(default=None, pattern=r"^[a-z0-9-]+$")


class SqsOptions(AwsOptions):
    """Options of `sqs://`. Encryption and tags apply to resources as they are created."""

    account: str | None = Field(default=None, pattern=r"^[0-9]{12}$")
    """The credentials' account id, for networks that cannot reach STS to ask for it."""

    message_group: Literal["partition", "key"] = "key"
    """What a FIFO message group is in the ordered topics that this process creates."""

    poll_wait: int = Field(default=10, ge=1, le=20)
    """Seconds that an idle poll waits."""

    audit_interval: float = Field(default=300, gt=0, le=900)
    """Seconds between a worker's checks that its queue is still subscribed to the topic."""

    creation_wait: float | None = Field(default=None, ge=0, le=5)
    """Seconds to leave a new queue alone: the one that AWS asks for, or none with `endpoint`."""

    max_message_bytes: int = Field(
        default=limits.TOPIC_BYTES, ge=limits.TOPIC_BYTES, le=limits.QUEUE_BYTES
    )
    """The limit on a publish, which new topics get as their MaximumMessageSize."""

    sqs_managed_sse: bool = True
    """Encrypt queues with SQS's own key, unless there is a `kms_key`."""

    kms_key: str | None = Field(default=None, min_length=1)
    """The id, ARN or alias of a customer managed key for topics and queues."""

    tags: dict[_TagName, _TagValue] = Field(default_factory=dict, max_length=49)
    """Tags of topics and queues; in a URL, `NAME:VALUE,NAME:VALUE`. The fiftieth is unibus's."""

    @field_validator("kms_key")
    @classmethod
    def _sns_can_use_it(cls, key: str | None) -> str | None:
        if key and "alias/aws/" in key:
            raise ValueError(
                "SNS cannot deliver to a queue under an AWS managed key; use a customer managed one"
            )
        return key

    @field_validator("tags", mode="before")
    @classmethod
    def _from_text(cls, tags: object) -> object:
        if not isinstance(tags, str):
            return tags
        pairs = [pair.partition(":") for pair in tags.split(",") if pair.strip()]
        if not all(colon for _, colon, _ in pairs):
            raise ValueError("must be NAME:VALUE,NAME:VALUE")
        return {name.strip(): value.strip() for name, _, value in pairs}

    @field_validator("tags")
    @classmethod
    def _not_reserved(cls, tags: dict[str, str]) -> dict[str, str]:
        if any(name.lower().startswith(("aws:", "unibus-")) for name in tags):
            raise ValueError('names that start with "aws:" or "unibus-" are reserved')
        return tags


def region_of(url: Url) -> str:
    """The region that a URL names."""
    if url.username is not None:
        raise ConfigError(
            "An sqs:// URL takes no credentials. They come from the AWS credential chain: "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile, or a role."
        )
    if len(url.hosts) == 1 and not url.path.strip("/"):
        host, port = url.hosts[0]
        if port is None and _REGION.fullmatch(host.lower()):
            return host.lower()
    raise ConfigError(
        f'"{url}" does not name a region. Write sqs://eu-west-1, '
        "or sqs://us-east-1?endpoint=http://localhost:5000 for an emulator."
    )
