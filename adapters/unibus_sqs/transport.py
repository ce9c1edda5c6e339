"""The port, on SNS topics and SQS queues."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from unibus.driver import Browser, Config, Receiver, Unsupported, gather_all
from unibus.driver.invocation import Record
from unibus.driver.model import Destination, Envelope, GroupSpec, KeyAside, SideQueue, Stats
from unibus.errors import AccessDenied, BrokerError, ConfigError, NotFound, PublishRefused
from unibus_sqs import limits, wire
from unibus_sqs.bindings import Address
from unibus_sqs.browser import MIN_HIDE, PATIENCE, SqsBrowser
from unibus_sqs.client.aws import DELAYED, HIDDEN, READY, Queue, Results, publish
from unibus_sqs.document import SqsState
from unibus_sqs.notes import Notes
from unibus_sqs.receiver import SqsReceiver
from unibus_sqs.topology import Topology


class SqsTransport(Topology):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.shared_state = SqsState(self._lookup, config.namespace)
        self.max_message_bytes = self._aws.options.max_message_bytes
        self._notes: dict[str, Notes] = {}

    def check_bindings(self) -> None:
        """Dead letters can be bound too. `Bindings` checks each as it is used."""

    async def open(self) -> None:
        await self._aws.open(self._bindings.queue_region())

    async def close(self) -> None:
        self._notes.clear()
        await self._aws.close()

    async def check(self) -> None:
        await self._aws.check()

    def measure(self, envelope: Envelope) -> int:
        return wire.measure(envelope)

    async def send(self, destination: Destination, batch: Sequence[Envelope]) -> Results:
        lookup = self._lookup
        if isinstance(destination, GroupSpec | SideQueue):
            queue = await self._lookup.queue(destination)
            by_key = isinstance(destination, GroupSpec) and await lookup.is_fed_by_key(destination)
        elif bound := self._bindings.topic_queue(destination.name):
            now, gone = self.config.clock.now(), f"{bound.binding}, which is not there."
            sent = await (await lookup.queue(bound)).send(batch, now, bound.by_key)
            # Only a send can tell, and declaring again would not bring it back.
            return [PublishRefused(f"{gone} {e}") if isinstance(e, NotFound) else e for e in sent]
        else:
            try:
                return await lookup.on_topic(destination, partial(publish, self._aws, batch))
            except (NotFound, AccessDenied) as error:
                return [error] * len(batch)
        return await queue.send(batch, self.config.clock.now(), by_key)

    async def receiver(self, group: GroupSpec, window: int) -> Receiver:
        if group.temporary:
            return await self._temporary(group)
        if bound := self._bindings.group(group):
            await self._lookup.existing(bound)  # Its error names the binding.
        queue = await self._lookup.queue(group)
        await queue.counts()  # Its URL may be remembered from before it was deleted.
        audit = None if bound else partial(self.audit, group.topic, queue)
        if not self.config.provision:  # Otherwise the declaration has just seen to both.
            await gather_all(self._lookup.existing(SideQueue(group, k)) for k in ("dead", "trial"))
            if audit:
                await audit()
        by_key = self._lookup.by_key(group.topic.name)
        return SqsReceiver(queue, group, by_key, await self._notes_of(group), audit)

    async def _notes_of(self, group: GroupSpec) -> Notes:
        name, queue = self._lookup.names_of(group).notes, await self._lookup.queue(group)
        owned = self.config.provision and not self._bindings.group(group)
        return self._notes.setdefault(name, Notes(self._lookup, name, queue, owned))

    async def keys_aside(self, group: GroupSpec) -> Sequence[KeyAside]:
        return list(await (await self._notes_of(group)).listed())

    async def amend(self, group: GroupSpec, old: KeyAside, note: str, until: float) -> bool:
        return await (await self._notes_of(group)).amend(old, note, until)

    async def _temporary(self, group: GroupSpec) -> Receiver:
        name = group.topic.name
        if self._bindings.topic_queue(name):
            raise Unsupported(
                f'Topic "{name}" is a queue, where a temporary subscription would take the '
                "workers' messages. Give it the group that is bound to the queue."
            )
        if not self.config.provision:
            raise Unsupported(
                f'A temporary subscription to "{name}" needs an SQS queue of its own, '
                "which provision=False forbids. Give it a group, or turn provisioning on."
            )
        queue, subscription = await self.create_temporary(group)
        audit = partial(self.audit, group.topic, queue)
        leave = partial(self.delete_temporary, queue, subscription)
        return SqsReceiver(queue, group, self._lookup.by_key(name), None, audit, leave)

    async def browse(self, side_queue: SideQueue) -> Browser:
        queue = await self._lookup.queue(side_queue)
        counts = await queue.counts()
        expected, is_dead = counts[READY], side_queue.kind == "dead"
        if is_dead and (source := await self._lookup.undelivered(side_queue.group)):
            with suppress(NotFound):
                expected += await self._collect_undelivered(side_queue.group, source, queue)
        return SqsBrowser(queue, side_queue, expected, counts[HIDDEN], self.config.notices)

    async def _collect_undelivered(self, group: GroupSpec, source: Queue, dead: Queue) -> int:
        """Move what SNS could not deliver to the other dead letters."""
        waiting = (await source.counts())[READY]
        poll = partial(source.poll, limits.BATCH, 1, MIN_HIDE)
        moved = 0
        while moved < waiting and (messages := await self._aws.run(poll)):
            entries = {m["MessageId"]: wire.decode(m, group.topic) for m in messages}
            copies = [Envelope(entry.body, entry.headers, id) for id, entry in entries.items()]
            if error := next(filter(None, await dead.send(copies, now=0)), None):
                raise error
            await source.delete([message["ReceiptHandle"] for message in messages], PATIENCE)
            moved += len(messages)
        return moved

    async def stats(self, group: GroupSpec) -> Stats:
        counts = await (await self._lookup.queue(group)).counts()
        try:
            dead = await (await self._lookup.queue(SideQueue(group))).size()
        except NotFound:
            if not self.config.provision:  # Nothing will make it again.
                raise
            dead = None
        if dead is not None and (source := await self._lookup.undelivered(group)):
            with suppress(NotFound):
                dead += await source.size()
        # Only CloudWatch knows an age, and looking at a message counts as a delivery.
        age = None if counts[READY] or counts[HIDDEN] else 0.0
        aside = []
        if group.topic.ordered and counts[HIDDEN]:
            notes = (await (await self._notes_of(group)).listed()).values()
            aside = [len(n.receipts) for n in notes if n.receipts and n.until > time.time()]
        hidden, delayed = max(0, counts[HIDDEN] - sum(aside)), counts[DELAYED] + sum(aside)
        return Stats(counts[READY], hidden, delayed, dead, age, keys_aside=len(aside))

    # `Invocable`, for AWS Lambda. Each delivery's handle is its message.

    def records(self, event: Mapping[str, Any], groups: Sequence[GroupSpec]) -> Sequence[Record]:
        try:
            pairs = [(each["eventSourceARN"], wire.from_event(each)) for each in event["Records"]]
        except (KeyError, TypeError, AttributeError):
            raise ConfigError(
                'This is not an SQS event, which has "Records" with eventSourceARN, messageId, '
                "receiptHandle, body and attributes. Give the function an SQS event source mapping."
            ) from None
        found, queues = [], {self._lookup.address(group): group for group in groups}
        for arn, message in pairs:
            group = _group_of(arn, queues)
            if not wire.is_probe(message):
                delivery = wire.decode(message, group.topic)
                delivery.handle = message
                # On a standard queue a message group is for fairness, and means no order.
                named = message["Attributes"].get("MessageGroupId", "")
                sequence = named if group.topic.ordered else None
                found.append(Record(group, delivery, sequence, wire.is_partition(message)))
        return found

    async def admit(self, records: Sequence[Record]) -> Sequence[Record]:
        arrivals = [(r.delivery, r.delivery.handle) for r in records if r.sequence is not None]
        waiting = await (await self._notes_of(records[0].group)).admit(arrivals)
        return [record for record in records if record.delivery not in waiting]

    async def set_aside(self, records: Sequence[Record], note: str, until: float) -> None:
        notes = await self._notes_of(records[0].group)
        if not await notes.set_aside([r.delivery.handle for r in records], note, until):
            records[0].delivery.lose()

    async def remove(self, records: Sequence[Record]) -> None:
        receipts = [record.delivery.handle["ReceiptHandle"] for record in records]
        queue = await self._lookup.queue(records[0].group)
        if await queue.delete(receipts, PATIENCE):
            raise BrokerError(f"SQS refused to delete messages of the event from {queue.name}.")
        notes = await self._notes_of(records[0].group)
        await notes.forget([r.delivery.handle for r in records if r.delivery.note])

    def response(self, unfinished: Sequence[Record]) -> dict[str, Any]:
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
