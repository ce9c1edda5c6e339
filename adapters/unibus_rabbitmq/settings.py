"""The options of an `amqp://` URL."""

from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from unibus.driver import Config, Options, TlsOptions

MAX_MESSAGE_BYTES = 16 * 1024 * 1024
MAX_TTL = 10 * 365 * 86_400.0


class QueueOptions(Options):
    """What can be set for the whole bus, and again for one topic."""

    queue_type: Literal["quorum", "classic"] = "quorum"
    """Of the queue that a group consumes. Retries and dead letters are always in quorum queues."""

    replicas: int | None = Field(default=None, ge=1)
    """Of each new quorum queue. By default three, or every node if there are fewer."""

    max_length: int | None = Field(default=None, ge=1)
    max_length_bytes: int | None = Field(default=None, ge=1)
    """The backlog at which a group's queue refuses new messages. It never drops old ones."""

    stream: bool = False
    """Also keep each message in a stream, from which groups can start and replay."""

    stream_max_bytes: int | None = Field(default=None, ge=1)

    @field_validator("queue_type", mode="before")
    @classmethod
    def _not_stream(cls, value: object) -> object:
        if value == "stream":
            raise ValueError(
                "workers cannot share a stream; set stream=true to keep one beside the queues"
            )
        return value


class Source(Options):
    """An existing exchange that feeds a topic's own."""

    exchange: str = Field(min_length=1)
    key: str = "#"
    arguments: dict[str, str | int | bool] = Field(default_factory=dict)


class TopicOptions(QueueOptions):
    sources: tuple[Source, ...] = ()

    binding_arguments: dict[str, str | int | bool] = Field(default_factory=dict)
    """What the groups of a topic that is bound to a headers exchange match."""


class RabbitOptions(TlsOptions, QueueOptions):
    auth: Literal["plain", "external"] = "plain"
    """With "external", the user is the one that the client certificate names."""

    max_message_bytes: int = Field(default=MAX_MESSAGE_BYTES, ge=64 * 1024, le=512 * 1024 * 1024)
    """The broker's `max_message_size`, which it does not tell its clients."""

    connection_name: str = Field(default="unibus", min_length=1)
    """What the broker's list of connections calls this process."""

    streams: bool = True
    """If false, create no stream: a new topic's catalog is a quorum queue, and nothing replays."""

    topics: dict[str, TopicOptions] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _history_needs_streams(self) -> Self:
        if not self.streams and (self.stream or any(t.stream for t in self.topics.values())):
            raise ValueError("stream=true keeps a stream, which streams=false forbids")
        return self

    def for_topic(self, topic: str) -> TopicOptions:
        """The topic's own options, and the bus's where it has none."""
        own = self.topics.get(topic) or TopicOptions()
        inherited = QueueOptions.model_fields.keys() - own.model_fields_set
        return own.model_copy(update={name: getattr(self, name) for name in inherited})


def addresses(config: Config) -> list[tuple[str, int]]:
    """The URL's hosts, with AMQP's port for those that name none."""
    options = config.options_as(RabbitOptions)
    secure = config.url.scheme == "amqps" or options.tls or options.tls_ca or options.tls_cert
    return config.url.addresses(5671 if secure else 5672)
