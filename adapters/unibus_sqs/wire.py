"""Messages as SNS and SQS carry them."""

import base64
import hashlib
import json
import math
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

from unibus.driver.headers import Header, fold_headers, headers_size, unfold_headers
from unibus.driver.model import Delivery, Envelope, TopicSpec, partition_for
from unibus_sqs import limits
from unibus_sqs.names import FIFO

ENCODING = "unibus-encoding"
"""The attribute that says how to read a body that does not travel as it is."""

PROBE = "unibus-probe"
"""The attribute of a message that only proves that SNS can deliver to a new queue."""

Json = dict[str, Any]

_NAME = re.compile(r"(?!(?i:aws|amazon)\.)[\w-]+(\.[\w-]+)*", re.ASCII)
_NOT_TEXT = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_FROM_SNS = {"Subject": "sns-subject", "TopicArn": "sns-topic-arn", "Timestamp": Header.TIME}
_GROUP_PREFIX = "unibus-"
_GROUP = re.compile(_GROUP_PREFIX + "([0-9]+)")
_HASHED_KEY = _GROUP_PREFIX + "key-"
_GROUP_ID = re.compile("[!-~]{1,128}")


@lru_cache(maxsize=1024)
def _is_name(name: str) -> bool:
    return len(name) <= 256 and name != ENCODING and _NAME.fullmatch(name) is not None


def _carries(name: str, value: str) -> bool:
    return _is_name(name) and value.isprintable() and "" != value == value.strip()


def _as_text(body: bytes) -> str | None:
    try:
        text = body.decode()
    except UnicodeDecodeError:
        return None
    return None if not text or text.isspace() or _NOT_TEXT.search(text) else text


def measure(envelope: Envelope) -> int:
    size = len(envelope.body)
    if _as_text(envelope.body) is None:
        size = (size + 2) // 3 * 4
    return size + headers_size(envelope.headers)


def _message_group(envelope: Envelope, by_key: bool) -> str:
    key = envelope.key
    if key is None or not by_key:
        return f"{_GROUP_PREFIX}{envelope.partition}"
    # As it is where possible, so that another producer's messages of that key share the group.
    if _GROUP_ID.fullmatch(key) and not key.startswith(_GROUP_PREFIX):
        return key
    return _HASHED_KEY + hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()


def is_partition(message: Json) -> bool:
    """Whether other keys share its message group."""
    return bool(_GROUP.fullmatch(message["Attributes"].get("MessageGroupId", "")))


def encode(
    envelope: Envelope, *, to_topic: bool, now: float, fifo: bool = False, by_key: bool = False
) -> tuple[Json, int]:
    """An entry of PublishBatch or SendMessageBatch, without its Id, and its size as AWS counts."""
    text, encoding = _as_text(envelope.body), None
    if not envelope.body:
        text, encoding = "-", "empty"
    elif text is None:
        text, encoding = base64.b64encode(envelope.body).decode(), "base64"
    elif not envelope.headers:
        # With no attribute at all, a body that looks like an SNS envelope would be unwrapped.
        # Any other goes without the mark if that is the only way for it to fit.
        fits = len(envelope.body) + len(f"{ENCODING}Stringtext") <= limits.TOPIC_BYTES
        encoding = "text" if fits or _notification(text) else None
    headers = fold_headers(envelope.headers, _carries, limits.ATTRIBUTES - bool(encoding))
    if encoding:
        headers[ENCODING] = encoding
    attributes = {name: {"DataType": "String", "StringValue": v} for name, v in headers.items()}
    entry: Json = {"Message" if to_topic else "MessageBody": text, "MessageAttributes": attributes}
    if envelope.partition is not None:
        entry["MessageGroupId"] = _message_group(envelope, by_key)
        entry["MessageDeduplicationId"] = envelope.token
    elif fifo:
        # A side queue. In a group of its own, an entry that is hidden by a browser hides no other.
        entry["MessageGroupId"] = f"{_GROUP_PREFIX}entry-{envelope.token}"
        entry["MessageDeduplicationId"] = envelope.token
    elif envelope.not_before is not None and (wait := envelope.not_before - now) > 0.2:
        # Delays are whole seconds. The core sits out the last fraction, or parks the rest again.
        entry["DelaySeconds"] = max(1, math.ceil(min(wait - 0.2, limits.MAX_DELAY)))
    size = len("".join([text, *headers, *headers.values()]).encode()) + len("String") * len(headers)
    return entry, size


def probe(topic_arn: str, token: str) -> Json:
    """A Publish request. It has expired, so that a worker that knows no probes drops it too."""
    headers = {Header.ID: token, PROBE: "1", "unibus-expires": "2000-01-01T00:00:00Z"}
    envelope = Envelope(b"probe", headers, token)
    entry, _ = encode(envelope, to_topic=True, now=0, fifo=topic_arn.endswith(FIFO))
    return {"TopicArn": topic_arn, **entry}


def is_probe(message: Json) -> bool:
    return message["Body"] == "probe" and PROBE in (message.get("MessageAttributes") or ())


def decode(message: Json, topic: TopicSpec | None = None, *, fifo: bool = False) -> Delivery:
    """A received message, with no handle. `topic` is None on a side queue, perhaps `fifo`."""
    text, broker_id = message["Body"], message["MessageId"]
    headers = {name: _value(v) for name, v in (message.get("MessageAttributes") or {}).items()}
    if not headers and (notification := _notification(text)):
        text, broker_id, headers = notification
    body = _body(text, headers)
    unfold_headers(headers)
    system = message.get("Attributes", {})
    partition, group = None, system.get("MessageGroupId", "")
    if fifo and not group.startswith(_GROUP_PREFIX):
        headers.setdefault(Header.KEY, group)
    if topic is not None and topic.ordered:
        if ours := _GROUP.fullmatch(group):
            partition = int(ours[1])
        else:
            key = headers.setdefault(Header.KEY, group)
            hashed = group.startswith(_HASHED_KEY)
            partition = partition_for(key if hashed else group, topic.partitions)
    count = int(system.get("ApproximateReceiveCount", 1))
    return Delivery(body, headers, count, partition, broker_id)


def _value(attribute: Json) -> str:
    text: str | None = attribute.get("StringValue")
    # Base64 is what an SNS envelope makes of a binary attribute, so the two deliveries agree.
    return base64.b64encode(attribute.get("BinaryValue", b"")).decode() if text is None else text


def _body(text: str, headers: dict[str, str]) -> bytes:
    """Undo the encoding. A marker that does not fit its body stays an ordinary header."""
    encoding = headers.get(ENCODING)
    if encoding == "base64":
        with suppress(ValueError):
            body = base64.b64decode(text, validate=True)
            del headers[ENCODING]
            return body
    elif encoding == "text":
        del headers[ENCODING]
    elif encoding == "empty" and text == "-":
        del headers[ENCODING]
        return b""
    return text.encode(errors="replace")


def _notification(text: str) -> tuple[str, str, dict[str, str]] | None:
    """The body, id and attributes inside an SNS envelope, if the text is one."""
    if '"TopicArn"' not in text:
        return None
    with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
        outer = json.loads(text)
        body, id = outer["Message"], outer["MessageId"]
        is_sns = outer["Type"] == "Notification" and outer["TopicArn"].startswith("arn:")
        if is_sns and isinstance(body, str) and isinstance(id, str):
            attributes = outer.get("MessageAttributes", {})
            # A CloudEvent, as unibus's own messages are, has just the headers it was given.
            added = {} if Header.SPEC_VERSION in attributes else _FROM_SNS
            headers = {h: outer[n] for n, h in added.items() if isinstance(outer.get(n), str)}
            return body, id, headers | {n: str(value["Value"]) for n, value in attributes.items()}
    return None


def from_event(entry: Json) -> Json:
    """A record of an AWS Lambda event, as ReceiveMessage would have given it."""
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
