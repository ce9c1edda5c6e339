"""The one place where aiokafka's exceptions become unibus errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from aiokafka import errors as kafka

from unibus.driver import PublishRefused, UnibusError, tls_failure
from unibus.errors import AccessDenied, BrokerError, Busy, ConfigError, Disconnected, NotFound

_BAD_LOGIN = (
    kafka.SaslAuthenticationFailed,
    kafka.UnsupportedSaslMechanismError,
    kafka.IllegalSaslStateError,
)
_TOO_LARGE = (kafka.MessageSizeTooLargeError, kafka.RecordListTooLargeError)

# Two codes that aiokafka has no class for.
INVALID_RECORD = 87
_THROTTLING_QUOTA_EXCEEDED = 89

InvalidRecordError = kafka.CorruptRecordException
"""What older brokers answer for an invalid record, and so what `INVALID_RECORD` is turned into."""

REFUSED_FOR_ONE = (*_TOO_LARGE, InvalidRecordError)
"""A batch that fails so was not stored, and some of its records might be if sent alone."""


class RecordRefused(PublishRefused):
    """The broker found a record invalid."""


class LeaseRefused(ConfigError):
    """The broker does not allow the session timeout."""


class Fenced(ConfigError):
    """Another static member has taken this one's place."""


_KINDS: dict[type[Exception], type[UnibusError]] = {
    OSError: Disconnected,
    kafka.KafkaConnectionError: Disconnected,
    kafka.NodeNotReadyError: Disconnected,
    kafka.RequestTimedOutError: Disconnected,
    kafka.KafkaTimeoutError: Disconnected,
    kafka.ConsumerStoppedError: Disconnected,
    kafka.ProducerClosed: Disconnected,
    kafka.TopicAuthorizationFailedError: AccessDenied,
    kafka.GroupAuthorizationFailedError: AccessDenied,
    kafka.ClusterAuthorizationFailedError: AccessDenied,
    kafka.UnknownTopicOrPartitionError: NotFound,
    kafka.InvalidConfigurationError: ConfigError,
    kafka.InvalidPartitionsError: ConfigError,
    kafka.InvalidReplicationFactorError: ConfigError,
    kafka.InvalidTopicError: ConfigError,
    kafka.PolicyViolationError: ConfigError,
    kafka.InvalidSessionTimeoutError: LeaseRefused,
    kafka.FencedInstanceIdError: Fenced,
}
_ADVICE: dict[type[UnibusError], str] = {
    AccessDenied: " The account lacks an ACL; see docs/backends/kafka.md.",
    LeaseRefused: " Choose a lease between the broker's group.min.session.timeout.ms and"
    " group.max.session.timeout.ms.",
    Fenced: " Another process has joined with the same instance_id. Give each its own, and restart"
    " this one.",
}


def translate(error: BaseException, doing: str) -> UnibusError:
    """`doing` completes the sentence "Cannot ..."."""
    if isinstance(error, UnibusError):
        return error
    otherwise = Busy if getattr(error, "retriable", False) else BrokerError
    kind = next((ours for theirs, ours in _KINDS.items() if isinstance(error, theirs)), otherwise)
    return kind(f"Cannot {doing}: {_words(error)}.{_ADVICE.get(kind, '')}")


@contextmanager
def translating(doing: str) -> Iterator[None]:
    try:
        yield
    except UnibusError:
        raise
    except Exception as error:
        raise translate(error, doing) from error


def raise_for(code: int, doing: str, detail: str | None = None) -> None:
    """Raise for the error code in a response, unless it is zero."""
    if code == _THROTTLING_QUOTA_EXCEEDED:
        raise Busy(
            f"Cannot {doing}: the cluster's quota of partitions to create or delete is used up "
            "for now. Try again in a few minutes: what has been done stays."
        )
    if code:
        kind = kafka.for_code(code)
        raise translate(kind(detail) if detail else kind(), doing)


def send_failure(error: BaseException, topic: str) -> UnibusError:
    """The result for the records of a batch that the producer gave up."""
    doing = f'write to the Kafka topic "{topic}"'
    if isinstance(error, InvalidRecordError):
        return RecordRefused(
            f"Cannot {doing}: the broker finds the record invalid. A compacted topic needs a key."
        )
    if isinstance(error, _TOO_LARGE):
        return PublishRefused(f"Cannot {doing}: the message is over its max.message.bytes.")
    if isinstance(error, kafka.InvalidTimestampError):
        return PublishRefused(f"Cannot {doing}: this machine's clock is too far from the broker's.")
    result = translate(error, doing)
    # An earlier try of the producer's may have been stored, which Busy would deny.
    return BrokerError(str(result)) if isinstance(result, Busy) else result


def connect_failure(error: BaseException, address: str, account: str) -> UnibusError:
    """Why a connection could not be made, or ended before its first answer."""
    if refusal := tls_failure(error, f"Kafka at {address}"):
        return refusal
    if isinstance(error, _BAD_LOGIN):
        # The broker's own words are left out: they may quote what it was sent.
        return AccessDenied(
            f"Kafka at {address} rejected {account} ({type(error).__name__}). "
            "Check the credentials and the option sasl."
        )
    if isinstance(error, UnibusError):
        return error
    return Disconnected(f"Cannot reach Kafka at {address}: {_words(error)}.")


def _words(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return str(error).rstrip(".") or type(error).__name__
