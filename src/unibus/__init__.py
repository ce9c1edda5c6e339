"""One publish/subscribe API over RabbitMQ, Kafka, NATS, SQS/SNS, PostgreSQL and SQLite."""

from unibus._api.dead_letter import DeadLetter
from unibus._api.depends import Depends
from unibus._api.message import Batch, Message, Outgoing
from unibus._api.middleware import Middleware
from unibus._api.retry import Breaker, Retry, RetryLater
from unibus._api.status import Health
from unibus._api.topic import Topic
from unibus._codec import Codec
from unibus._codec.events import event
from unibus._engine.dead_letters import DeadLetters
from unibus._stores.dedup import Dedup
from unibus.bus import Bus
from unibus.driver import Stats
from unibus.errors import (
    AccessDenied,
    BrokerError,
    Busy,
    CodecUnavailable,
    ConfigError,
    Disconnected,
    HandlerTimeout,
    InvalidMessage,
    MessageTooLarge,
    NotFound,
    NotOpen,
    PublishError,
    PublishManyError,
    PublishRefused,
    PublishUnknown,
    Reject,
    RequestTimeout,
    ResponderError,
    TopicMismatch,
    UnibusError,
    Unsupported,
)
from unibus.router import Router

__all__ = [
    "AccessDenied",
    "Batch",
    "Breaker",
    "BrokerError",
    "Bus",
    "Busy",
    "Codec",
    "CodecUnavailable",
    "ConfigError",
    "DeadLetter",
    "DeadLetters",
    "Dedup",
    "Depends",
    "Disconnected",
    "HandlerTimeout",
    "Health",
    "InvalidMessage",
    "Message",
    "MessageTooLarge",
    "Middleware",
    "NotFound",
    "NotOpen",
    "Outgoing",
    "PublishError",
    "PublishManyError",
    "PublishRefused",
    "PublishUnknown",
    "Reject",
    "RequestTimeout",
    "ResponderError",
    "Retry",
    "RetryLater",
    "Router",
    "Stats",
    "Topic",
    "TopicMismatch",
    "UnibusError",
    "Unsupported",
    "event",
]
