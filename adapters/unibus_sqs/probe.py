"""Proving that SNS can deliver to a new queue.

SNS confirms a publish before it delivers. A new subscription or policy can drop messages for some
seconds, and a wrong KMS key policy drops all of them, without a sign.

A probe on the group's real topic would reach every other subscriber, other people's programs too.
So it goes through a topic that feeds this queue alone, has the same key, is allowed by the same
policy, and is subscribed after the real one. The queue is created with the statement that allows
that topic, and loses it once a message has arrived: until then every declaration probes.
"""

import asyncio
import time
import uuid
from contextlib import suppress
from functools import partial

from unibus.driver import BrokerError, NotFound, UnibusError, gather_all, uninterrupted
from unibus_sqs import names, plan, wire
from unibus_sqs.client.aws import Aws
from unibus_sqs.client.queues import Queue
from unibus_sqs.errors import Exists
from unibus_sqs.limits import BATCH
from unibus_sqs.wire import Json

PATIENCE = 45
HIDE = 3
LATE_SECONDS = 5
CLEAN_UP_SECONDS = 2


def topic_arn(aws: Aws, queue: str) -> str:
    return aws.arn("sns", names.probe_name(queue))


async def prove(queue: Queue) -> None:
    """Return once a message has reached the queue, here or in a process that raced this one."""
    aws, arn = queue.aws, topic_arn(queue.aws, queue.name)
    until, connected, sent = time.monotonic() + PATIENCE, False, 0
    try:
        while True:
            try:
                if not connected:
                    await _connect(queue, arn)
                connected = True
                arrived = await _round(queue, arn, first=not sent)
                sent += 1
            except NotFound:  # A rival has removed the topic.
                arrived, connected = [], False
                await asyncio.sleep(0.1)
            policy = (await queue.attributes("Policy")).get("Policy")
            if not plan.allows(policy, arn):
                break
            if arrived:
                proven = plan.no_longer_allowing(policy, arn)
                await queue.call("set_queue_attributes", Attributes={"Policy": proven})
                break
            if time.monotonic() > until:
                raise BrokerError(
                    f"SNS accepted messages for the new queue {queue.name}, and none arrived in "
                    f"{PATIENCE} s. With kms_key, the key's policy must give kms:GenerateDataKey* "
                    "and kms:Decrypt to sns.amazonaws.com. Otherwise look for a policy that "
                    "denies sqs:SendMessage to SNS."
                )
        if arrived:
            await _remove_late_probes(queue, arrived, sent)
    finally:
        await uninterrupted(remove_topic(aws, queue.name))


async def _connect(queue: Queue, arn: str) -> None:
    aws = queue.aws
    with suppress(Exists):
        await aws.sns("create_topic", **plan.topic(aws, names.probe_name(queue.name), None))
    with suppress(Exists):
        await aws.sns("subscribe", **plan.subscription(aws, arn, queue.name))


async def _round(queue: Queue, arn: str, first: bool) -> list[Json]:
    """Send a probe, and return what has reached the queue. A real message is proof too."""

    async def publish() -> list[Json]:
        await queue.aws.sns("publish", **wire.probe(arn, uuid.uuid4().hex))
        return []

    poll = partial(_poll, queue)
    if first:
        await publish()
        return await queue.aws.run(poll)
    # A worker that did not wait for the proof may be polling, and would always be first.
    return (await gather_all([queue.aws.run(poll), publish()]))[0]


async def _remove_late_probes(queue: Queue, arrived: list[Json], sent: int) -> None:
    """A probe that stays counts as backlog until a worker drops it. A lost one never comes."""
    until = time.monotonic() + LATE_SECONDS
    # Each poll counts as a delivery of the real messages that it finds, so one ends the wait.
    while len(arrived) < sent and all(map(wire.is_probe, arrived)) and time.monotonic() < until:
        arrived = arrived + await queue.aws.run(partial(_poll, queue))


def _poll(queue: Queue) -> list[Json]:
    messages = queue.poll(BATCH, 1, HIDE)
    queue.discard([message for message in messages if wire.is_probe(message)])
    queue.hand_back([message for message in messages if not wire.is_probe(message)])
    return messages


async def remove_topic(aws: Aws, queue: str) -> None:
    # Nothing publishes to a topic that stays, so it does no harm.
    with suppress(UnibusError, TimeoutError):
        async with asyncio.timeout(CLEAN_UP_SECONDS):
            if not aws.closed:
                await aws.sns("delete_topic", TopicArn=topic_arn(aws, queue))
