"""The events with which AWS Lambda delivers a queue's messages, and the answer to them."""

from collections.abc import Mapping, Sequence
from typing import Any

from unibus.driver import ConfigError, GroupSpec
from unibus.driver.invocation import Record
from unibus_sqs import wire
from unibus_sqs.bindings import Address
from unibus_sqs.wire import Json


def records(event: Mapping[str, Any], groups: Mapping[Address, GroupSpec]) -> list[Record]:
    """Each delivery's handle is its message, as ReceiveMessage would have given it."""
    try:
        pairs = [(entry["eventSourceARN"], _as_received(entry)) for entry in event["Records"]]
    except (KeyError, TypeError, AttributeError):
        raise ConfigError(
            'This is not an SQS event, which has "Records" with eventSourceARN, messageId, '
            "receiptHandle, body and attributes. Give the function an SQS event source mapping."
        ) from None
    found = []
    for arn, message in pairs:
        group = _group_of(arn, groups)
        if not wire.is_probe(message):
            delivery = wire.decode(message, group.topic)
            delivery.handle = message
            # On a standard queue a message group is for fairness, and means no order.
            sequence = (
                message["Attributes"].get("MessageGroupId", "") if group.topic.ordered else None
            )
            found.append(Record(group, delivery, sequence, wire.is_partition(message)))
    return found


def response(unfinished: Sequence[Record]) -> Json:
    ids = (record.delivery.handle["MessageId"] for record in unfinished)
    return {"batchItemFailures": [{"itemIdentifier": id} for id in ids]}


def _group_of(arn: str, groups: Mapping[Address, GroupSpec]) -> GroupSpec:
    for queue, group in groups.items():
        account = queue.account or arn.split(":")[-2:][0]
        if arn.endswith(f":sqs:{queue.region}:{account}:{queue.name}"):
            return group
    known = ", ".join(f"{queue.name} in {queue.region}" for queue in groups)
    raise ConfigError(
        f"The event comes from {arn}, and the subscriptions read {known}. Check the namespace "
        "and the region, or bind a group to that queue in the setting resources."
    )


def _as_received(entry: Json) -> Json:
    # A binary value is Base64 text already, which is what a header would get.
    attributes = {
        name: {"StringValue": value.get("stringValue") or value.get("binaryValue") or ""}
        for name, value in (entry.get("messageAttributes") or {}).items()
    }
    return {
        "MessageId": entry["messageId"],
        "ReceiptHandle": entry["receiptHandle"],
        "Body": entry["body"],
        "Attributes": entry["attributes"],
        "MessageAttributes": attributes,
    }
