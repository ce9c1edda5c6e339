"""The port, on SNS topics and SQS queues."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from unibus.driver import (
    Browser,
    Config,
    Destination,
    Envelope,
    GroupSpec,
    NotFound,
    Receiver,
    Resource,
    Shelf,
    Stats,
    TopicSpec,
    Transport,
    UnibusError,
    Unsupported,
)
from unibus_sqs import limits, names, sender, wire
from unibus_sqs.aws import Aws
from unibus_sqs.browser import MIN_HIDE, PATIENCE, SqsBrowser
from unibus_sqs.errors import repeatable
from unibus_sqs.queues import DELAYED, HIDDEN, READY, Queue
from unibus_sqs.receiver import SqsReceiver
from unibus_sqs.settings import SqsOptions, region_of
from unibus_sqs.topology import Topology


class SqsTransport(Transport):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._aws = Aws(region_of(config.url), config.options_as(SqsOptions))
        self._topology = Topology(self._aws, config)

    @repeatable
    async def open(self) -> None:
        await self._aws.open()

    async def close(self) -> None:
        self._aws.threads.close()

    @repeatable
    async def check(self) -> None:
        await self._aws.check()

    @repeatable
    async def describe(self, topic: str) -> TopicSpec | None:
        return await self._topology.describe(topic)

    @repeatable
    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        return await self._topology.declare_topic(topic)

    @repeatable
    async def declare_group(self, group: GroupSpec) -> None:
        await self._topology.declare_group(group)

    @repeatable
    async def delete_group(self, topic: str, group: str) -> None:
        await self._topology.delete_group(topic, group)

    @repeatable
    async def delete_topic(self, topic: str) -> None:
        await self._topology.delete_topic(topic)

    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        namespace = self.config.namespace
        if isinstance(target, TopicSpec):
            if self.config.resource(target.name):
                return []
            name = names.topic_name(namespace, target.name, target.ordered)
            claim = names.claim_name(namespace, target.name)
            return [
                Resource("SNS topic", name, f'messages; display name "{names.label(target)}"'),
                Resource("SNS topic", claim, "settles which of two first declarations stands"),
            ]
        queues, ordered = self._topology.names_of(target), target.topic.ordered
        plan = [
            Resource("SQS queue", queues.shelf("dead"), "dead letters"),
            Resource("SQS queue", queues.shelf("trial"), "notes on messages suspected of crashes"),
        ]
        if self.config.resource(target.topic.name, target.name):
            return plan
        if ordered:
            plan.append(Resource("SQS queue", queues.undelivered(True), "what SNS cannot deliver"))
        return [
            Resource("SQS queue", queues.queue(ordered), "messages and retries"),
            Resource("SNS subscription", queues.queue(ordered), "raw delivery, with redrive"),
            *plan,
        ]

    def measure(self, envelope: Envelope) -> int:
        return wire.measure(envelope)

    async def send(
        self, destination: Destination, batch: Sequence[Envelope]
    ) -> Sequence[UnibusError | None]:
        if isinstance(destination, GroupSpec):
            return await self._enqueue(await self._topology.group_queue(destination), batch)
        if isinstance(destination, Shelf):
            return await self._enqueue(await self._shelf(destination), batch)
        arn = self._topology.topic_arn(destination.name, destination.ordered)
        return await sender.send(
            lambda entries: self._aws.sns(
                "publish_batch", TopicArn=arn, PublishBatchRequestEntries=entries
            ),
            [wire.encode(envelope, to_topic=True, now=0) for envelope in batch],
            limits.TOPIC_BYTES,
            arn,
        )

    async def _enqueue(self, queue: Queue, batch: Sequence[Envelope]) -> list[UnibusError | None]:
        now = self.config.clock.now()
        return await sender.send(
            lambda entries: queue.call("send_message_batch", Entries=entries),
            [wire.encode(envelope, to_topic=False, now=now) for envelope in batch],
            limits.QUEUE_BYTES,
            queue.url,
        )

    @repeatable
    async def receiver(self, group: GroupSpec, window: int) -> Receiver:
        topology = self._topology
        if not group.temporary:
            queue = await topology.group_queue(group)
            await queue.counts()  # Its URL may be remembered from before it was deleted.
            if self.config.resource(group.topic.name, group.name):
                return SqsReceiver(queue, group)
            return SqsReceiver(queue, group, partial(topology.audit, group.topic, queue))
        if not self.config.provision:
            raise Unsupported(
                f'A temporary subscription to "{group.topic.name}" needs an SQS queue of its own, '
                "which provision=False forbids. Give it a group, or turn provisioning on."
            )
        queue, subscription = await topology.create_temporary(group)
        audit = partial(topology.audit, group.topic, queue)
        leave = partial(topology.delete_temporary, queue, subscription)
        return SqsReceiver(queue, group, audit, leave)

    @repeatable
    async def browse(self, shelf: Shelf) -> Browser:
        queue = await self._shelf(shelf)
        expected = (await queue.counts())[READY]
        if shelf.kind == "dead" and shelf.group.topic.ordered:
            with suppress(NotFound):
                expected += await self._shelve_undelivered(shelf.group, queue)
        return SqsBrowser(queue, expected)

    async def _shelf(self, shelf: Shelf) -> Queue:
        return await self._topology.queue(self._topology.names_of(shelf.group).shelf(shelf.kind))

    async def _undelivered(self, group: GroupSpec) -> Queue:
        return await self._topology.queue(self._topology.names_of(group).undelivered(True))

    async def _shelve_undelivered(self, group: GroupSpec, dead: Queue) -> int:
        """Move what SNS could not deliver out of its FIFO queue, which cannot be browsed."""
        source = await self._undelivered(group)
        waiting = (await source.counts())[READY]
        poll = partial(source.poll, limits.BATCH, 1, MIN_HIDE)
        moved = 0
        while moved < waiting and (messages := await self._aws.threads.run(poll)):
            entries = [wire.decode(message, group.topic) for message in messages]
            copies = [Envelope(entry.body, entry.headers, token="") for entry in entries]
            if error := next(filter(None, await self._enqueue(dead, copies)), None):
                raise error
            await source.delete([message["ReceiptHandle"] for message in messages], PATIENCE)
            moved += len(messages)
        return moved

    @repeatable
    async def stats(self, group: GroupSpec) -> Stats:
        counts = await (await self._topology.group_queue(group)).counts()
        dead = None
        with suppress(NotFound):
            dead = sum((await (await self._shelf(Shelf(group))).counts()).values())
            if group.topic.ordered:
                dead += sum((await (await self._undelivered(group)).counts()).values())
        return Stats(counts[READY], counts[HIDDEN], counts[DELAYED], dead)
