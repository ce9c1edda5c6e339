"""Finding the topics, queues and subscriptions behind the port's names. Changes nothing."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from unibus.driver import AccessDenied, Config, GroupSpec, NotFound, SideQueue, TopicSpec
from unibus_sqs import names, plan
from unibus_sqs.bindings import Address, Bindings
from unibus_sqs.client.aws import Aws, Queue
from unibus_sqs.names import FIFO

T = TypeVar("T")
Where = Address | GroupSpec | SideQueue | str
"""A queue: by its address, by what it is for, or by its name in the own account."""

RETENTION = "MessageRetentionPeriod"
_DECLARE = '"unibus declare" creates it, and with --plan lists it.'


class Lookup:
    def __init__(self, aws: Aws, config: Config) -> None:
        self.bindings = Bindings(config, aws.region)
        self.aws, self._namespace = aws, config.namespace
        self._queues: dict[Address, Queue] = {}
        self.seen_by_key: dict[str, bool] = {}

    def names_of(self, group: GroupSpec) -> names.GroupNames:
        return names.group_names(self._namespace, group.topic.name, group.name)

    def by_key(self, topic: str) -> bool:
        """Whether an ordered topic's message groups are its keys: as last seen, or as asked for."""
        if bound := self.bindings.topic(topic):
            return bound.by_key
        return self.seen_by_key.get(topic, self.aws.options.message_group == "key")

    def planned_arn(self, topic: str, ordered: bool, by_key: bool | None = None) -> str:
        """A topic's ARN, with a placeholder for the account while that is not known."""
        if bound := self.bindings.topic(topic):
            return self.aws.arn("sns", bound.name, bound.region, bound.account)
        by_key = self.by_key(topic) if by_key is None else by_key
        return self.aws.arn("sns", names.topic_name(self._namespace, topic, ordered, by_key))

    async def topic_arn(self, topic: str, ordered: bool) -> str:
        await self.aws.identify()
        return self.planned_arn(topic, ordered)

    async def possible_arns(self, topic: str) -> dict[str, bool]:
        """Where a topic's SNS topic can be, each with whether that means groups by key."""
        await self.aws.identify()
        shapes = (False, False), (True, False), (True, True)
        return {self.planned_arn(topic, ordered, by_key): by_key for ordered, by_key in shapes}

    async def on_topic(self, topic: TopicSpec, call: Callable[[str, bool], Awaitable[T]]) -> T:
        """Call with a topic's ARN and `by_key`, and with the other format's if it is not there.

        The topic may have moved, and an account that may not describe it has only a guess.
        """
        arn, by_key = await self.topic_arn(topic.name, topic.ordered), self.by_key(topic.name)
        try:
            return await call(arn, by_key)
        except (NotFound, AccessDenied):  # Its rights may name only the topic that exists.
            if (other := self.planned_arn(topic.name, topic.ordered, not by_key)) != arn:
                with suppress(NotFound, AccessDenied):
                    result = await call(other, not by_key)
                    self.seen_by_key[topic.name] = not by_key
                    return result
            raise

    async def is_fed_by_key(self, group: GroupSpec) -> bool:
        """`by_key`, asked afresh: unlike a topic, a queue takes message groups of either format."""
        topic = group.topic
        if topic.ordered and not self.bindings.topic(topic.name):
            ask = partial(self.aws.sns, "get_topic_attributes")
            try:
                await self.on_topic(topic, lambda arn, _: ask(TopicArn=arn))
            except (AccessDenied, NotFound):
                if not self.bindings.group(group):
                    policy = await (await self.queue(group)).policy()
                    return plan.allows(policy, self.planned_arn(topic.name, True, True))
        return self.by_key(topic.name)

    async def queue(self, where: Where) -> Queue:
        """A queue that is, or once was, there. Its URL is the same if it is made again."""
        address = self.address(where)
        if (queue := self._queues.get(address)) is None:
            url = await self._url(address)
            queue = self._queues[address] = Queue(self.aws, url, address.region)
        return queue

    def remember(self, name: str, url: str) -> Queue:
        queue = self._queues[self.address(name)] = Queue(self.aws, url)
        return queue

    def forget(self, where: Where) -> None:
        self._queues.pop(self.address(where), None)

    def address(self, where: Where) -> Address:
        if isinstance(where, GroupSpec):
            where = self.bindings.group(where) or self.names_of(where).queue(where.topic.ordered)
        elif isinstance(where, SideQueue):
            bound = self.bindings.dead_letters(where.group) if where.kind == "dead" else None
            where = bound or self.names_of(where.group).side_queue(where.kind)
        return Address("sqs", self.aws.region, None, where) if isinstance(where, str) else where

    async def _url(self, address: Address) -> str:
        if address.account:
            # Policies often leave GetQueueUrl out, and AWS then says that there is no such queue.
            return f"{await self.aws.sqs_url(address.region)}/{address.account}/{address.name}"
        try:
            found = await self.aws.sqs("get_queue_url", address.region, QueueName=address.name)
        except NotFound as error:
            raise _missing(address, "sqs:GetQueueUrl", error) from None
        return str(found["QueueUrl"])

    async def existing(self, where: Where) -> Queue:
        """A queue that is there now."""
        self.forget(address := self.address(where))
        queue = await self.queue(address)
        if address.account:
            try:
                with suppress(AccessDenied):
                    await queue.attributes("QueueArn")
            except NotFound as error:
                raise _missing(address, "sqs:GetQueueAttributes", error) from None
        return queue

    async def undelivered(self, group: GroupSpec) -> Queue | None:
        """Where SNS puts what it cannot deliver, if that is not among the dead letters."""
        name = self.names_of(group).undelivered(group.topic.ordered)
        if not self.bindings.group(group) and self.address(name) != self.address(SideQueue(group)):
            with suppress(NotFound):
                return await self.queue(name)
        return None

    async def describe(self, topic: str) -> TopicSpec | None:
        if queue := self.bindings.topic_queue(topic):
            return await self.as_queue_has_it(TopicSpec(topic), queue)
        for arn, by_key in (await self.possible_arns(topic)).items():
            if (label := await self.label(arn)) is not None:
                if arn.endswith(FIFO):
                    self.seen_by_key[topic] = by_key
                spec = names.from_label(topic, label) or TopicSpec(topic)
                return replace(spec, ordered=arn.endswith(FIFO))
        return None

    async def as_queue_has_it(self, topic: TopicSpec, address: Address) -> TopicSpec:
        self.forget(address)
        queue, retention = await self.queue(address), topic.retention
        # A publisher may have no right but to send, and AWS may hide the queue from all else.
        with suppress(AccessDenied, NotFound):
            retention = float((await queue.attributes("All")).get(RETENTION, retention))
        return replace(topic, ordered=address.fifo, retention=retention)

    async def label(self, arn: str) -> str | None:
        try:
            found = await self.aws.sns("get_topic_attributes", TopicArn=arn)
        except NotFound:
            return None
        return found["Attributes"].get("DisplayName") or ""

    async def subscriptions(self, topic_arn: str) -> dict[str, str]:
        """Subscription ARNs by the ARN of their queue. An account gets 30 such calls a second."""
        ask = partial(self.aws.sns, "list_subscriptions_by_topic", TopicArn=topic_arn)
        found = await self.aws.pages(ask, "Subscriptions")
        # Not those that are "Deleted" or pending.
        return {s["Endpoint"]: arn for s in found if (arn := s["SubscriptionArn"])[:4] == "arn:"}

    async def queues_of(self, topic: str) -> list[str]:
        """The names of a topic's queues. SQS may leave out those of the last minute."""
        return await self.queues_named(names.topic_stem(self._namespace, topic) + "-")

    async def queues_named(self, prefix: str) -> list[str]:
        ask = partial(self.aws.sqs, "list_queues", MaxResults=1000, QueueNamePrefix=prefix)
        return [url.rpartition("/")[2] for url in await self.aws.pages(ask, "QueueUrls")]


def _missing(address: Address, permission: str, error: NotFound) -> NotFound:
    text = f"{address.binding}, which is not there in {address.region}."
    if not address.binding:
        text = f"There is no queue {address.name} in {address.region}. {_DECLARE}"
    return NotFound(f"{text} AWS says the same to an account without {permission}. {error}")
