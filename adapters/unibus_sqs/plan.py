"""The settings of each resource, as the parameters of the request that creates it. No I/O."""

import json
import math

from unibus.driver import GroupSpec, Resource, TopicSpec, digest
from unibus_sqs import limits
from unibus_sqs.client.aws import Aws
from unibus_sqs.names import FIFO, GroupNames
from unibus_sqs.wire import Json

QUEUE = "SQS queue"
Plan = list[Resource]


def queue_retention(topic: TopicSpec) -> float:
    """How long a group's queue keeps messages.

    SQS counts from the send, and retention counts from when a message is due. A worker parks a
    delayed message again at each pass, and the queue has room for a time without one.
    """
    longest_wait = 0 if topic.ordered else max(topic.retention, limits.MAX_DELAY)
    return min(topic.retention + longest_wait, limits.MAX_RETENTION)


def topic(aws: Aws, name: str, label: str | None) -> Json:
    """For CreateTopic. A probe's topic has no `label`."""
    options = aws.options
    attributes = {"DisplayName": label} if label else {}
    if name.endswith(FIFO):
        attributes |= {"FifoTopic": "true", "FifoThroughputScope": "MessageGroup"}
    if options.max_message_bytes != limits.TOPIC_BYTES:
        attributes["MaximumMessageSize"] = str(options.max_message_bytes)
    if options.kms_key:
        attributes["KmsMasterKeyId"] = options.kms_key
    params: Json = {"Name": name, "Attributes": attributes}
    if options.tags:
        params["Tags"] = [{"Key": key, "Value": value} for key, value in options.tags.items()]
    return params


def queue(aws: Aws, name: str, retention: float, *sources: str) -> Json:
    """For CreateQueue. `sources` are the SNS topics that may send to it."""
    options = aws.options
    seconds = math.ceil(min(max(retention, limits.MIN_RETENTION), limits.MAX_RETENTION))
    attributes = {
        "MessageRetentionPeriod": str(seconds),
        # Some tools still default to 256 KiB, which leaves no room for a dead letter's headers.
        "MaximumMessageSize": str(limits.QUEUE_BYTES),
    }
    if name.endswith(FIFO):
        # High-throughput mode. A copy that is sent again has the same group, so is still found.
        attributes |= {
            "FifoQueue": "true",
            "DeduplicationScope": "messageGroup",
            "FifoThroughputLimit": "perMessageGroupId",
        }
    for source in sources:
        attributes["Policy"] = allowing(attributes.get("Policy"), source, aws.arn("sqs", name))
    if options.kms_key:
        attributes["KmsMasterKeyId"] = options.kms_key
    else:
        attributes["SqsManagedSseEnabled"] = json.dumps(options.sqs_managed_sse)
    params: Json = {"QueueName": name, "Attributes": attributes}
    if options.tags:
        params["tags"] = dict(options.tags)
    return params


def topic_queue(aws: Aws, name: str, topic: TopicSpec, *sources: str) -> Json:
    return queue(aws, name, queue_retention(topic), *sources)


def document_queue(aws: Aws, name: str) -> Json:
    params = queue(aws, name, limits.MAX_RETENTION)
    params["Attributes"]["VisibilityTimeout"] = "0"
    return params


def subscription(aws: Aws, topic_arn: str, name: str, undelivered: str | None = None) -> Json:
    """For Subscribe."""
    attributes = {"RawMessageDelivery": "true"}
    if undelivered is not None:
        target = aws.arn("sqs", undelivered)
        attributes["RedrivePolicy"] = json.dumps({"deadLetterTargetArn": target})
    arn = aws.arn("sqs", name)
    return {"TopicArn": topic_arn, "Protocol": "sqs", "Endpoint": arn, "Attributes": attributes}


def group(aws: Aws, spec: GroupSpec, own: GroupNames, source: str | None, has_dead: bool) -> Plan:
    """A group's resources, in an order in which they can be created.

    `source` is the topic that feeds it, unless it is bound. With `has_dead`, its dead letters are.
    """
    main, undelivered = own.queue(spec.topic.ordered), own.undelivered(spec.topic.ordered)
    purposes = {own.side_queue("trial"): "markers of messages suspected of crashes"}
    if source:
        purposes[undelivered] = "what SNS cannot deliver"
    if not has_dead:
        purposes[own.side_queue("dead")] = "dead letters"
    found = []
    for name, purpose in sorted(purposes.items()):
        sources = [source] if source and name == undelivered else []
        found.append((name, purpose, queue(aws, name, spec.dead_retention, *sources)))
    if spec.topic.ordered:
        found.append((own.notes, "why keys are set aside", document_queue(aws, own.notes)))
    if source is None:
        return [Resource(QUEUE, *each) for each in found]
    found.insert(0, (main, "messages and retries", topic_queue(aws, main, spec.topic, source)))
    feed = "raw delivery, with redrive", subscription(aws, source, main, undelivered)
    return [*(Resource(QUEUE, *each) for each in found), Resource("SNS subscription", main, *feed)]


def allows(policy: str | None, topic_arn: str) -> bool:
    """Whether a queue's policy has unibus's statement for a topic."""
    return any(_is_for(statement, topic_arn) for statement in _statements(policy))


def allowing(policy: str | None, topic_arn: str, queue_arn: str) -> str:
    """A queue's policy, with a statement added that lets the topic send."""
    ours = {
        "Sid": "unibus" + digest(topic_arn),
        "Effect": "Allow",
        "Principal": {"Service": "sns.amazonaws.com"},
        "Action": "sqs:SendMessage",
        "Resource": queue_arn,
        "Condition": {"ArnEquals": {"aws:SourceArn": topic_arn}},
    }
    return json.dumps(_document(policy) | {"Statement": [*_statements(policy), ours]})


def no_longer_allowing(policy: str | None, topic_arn: str) -> str:
    others = [s for s in _statements(policy) if not _is_for(s, topic_arn)]
    return json.dumps(_document(policy) | {"Statement": others})


def _is_for(statement: Json, topic_arn: str) -> bool:
    # One that was made from a plan has the Sid of an ARN without its account.
    sid, condition = statement.get("Sid", ""), {"ArnEquals": {"aws:SourceArn": topic_arn}}
    from_plan = sid.startswith("unibus") and statement.get("Condition") == condition
    return bool(sid == "unibus" + digest(topic_arn) or from_plan)


def _statements(policy: str | None) -> list[Json]:
    statements = _document(policy).get("Statement", [])
    return [statements] if isinstance(statements, dict) else list(statements)


def _document(policy: str | None) -> Json:
    return json.loads(policy) if policy else {"Version": "2012-10-17"}
