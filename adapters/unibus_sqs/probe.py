"""Connecting SNS to a new queue, and proving that it can deliver.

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
from collections.abc import Awaitable
from contextlib import suppress
from functools import partial
from typing import Any

from unibus.driver import BrokerError, NotFound, UnibusError, gather_all, uninterrupted
from unibus_sqs import names, plan, wire
from unibus_sqs.client.aws import Aws, Queue
from unibus_sqs.client.errors import Exists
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
                    await create_topic(aws, names.probe_name(queue.name), None)
                    await subscribe(aws, arn, queue.name)
                connected = True
                arrived = await _round(queue, arn, first=not sent)
                sent += 1
            except NotFound:  # A rival has removed the topic.
                arrived, connected = [], False
                await asyncio.sleep(0.1)
            policy = await queue.policy()
            if not plan.allows(policy, arn):
                break
            if arrived:
                await queue.set(Policy=plan.no_longer_allowing(policy, arn))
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
        await remove_topic(aws, queue.name)


async def create_topic(aws: Aws, name: str, label: str | None) -> None:
    with suppress(Exists):
        await aws.sns("create_topic", **plan.topic(aws, name, label))


async def subscribe(aws: Aws, arn: str, queue: str, undelivered: str | None = None) -> str | None:
    params = plan.subscription(aws, arn, queue, undelivered)
    with suppress(Exists):
        response = await aws.sns("subscribe", **params, ReturnSubscriptionArn=True)
        return str(response["SubscriptionArn"])
    return None


async def _round(queue: Queue, arn: str, first: bool) -> list[Json]:
    """Send a probe, and return what has reached the queue. A real message is proof too."""
    publish = queue.aws.sns("publish", **wire.probe(arn, uuid.uuid4().hex))
    poll = partial(_poll, queue)
    if first:
        await publish
        return await queue.aws.run(poll)
    # A worker that did not wait for the proof may be polling, and would always be first.
    both: list[Any] = await gather_all([queue.aws.run(poll), publish])
    return list(both[0])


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
    if not aws.closed:  # Nothing publishes to a topic that stays, so it does no harm.
        await clean_up(aws.sns("delete_topic", TopicArn=topic_arn(aws, queue)))


async def clean_up(call: Awaitable[object]) -> None:
    """Try it for a moment, even if the caller is cancelled."""
    with suppress(UnibusError, TimeoutError):
        await uninterrupted(asyncio.wait_for(call, CLEAN_UP_SECONDS))
