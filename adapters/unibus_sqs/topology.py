"""Finding, making and removing topics, queues and subscriptions."""

from __future__ import annotations

import asyncio
import json
import math
import time
import uuid
from contextlib import suppress
from dataclasses import replace
from functools import partial

from unibus.driver import (
    AccessDenied,
    Busy,
    Config,
    ConfigError,
    Disconnected,
    GroupSpec,
    NotFound,
    TopicMismatch,
    TopicSpec,
    UnibusError,
    digest,
)
from unibus_sqs import limits, names
from unibus_sqs.aws import ANSWER_SECONDS, Aws, together
from unibus_sqs.errors import Exists, ServerFault
from unibus_sqs.names import FIFO
from unibus_sqs.queues import Queue
from unibus_sqs.wire import Json

# A temporary queue carries the time of its owner's last sign of life in this tag.
ALIVE = "unibus-alive"
ABANDONED_SECONDS = 3600
RESTORE_SECONDS = 20


class Topology:
    def __init__(self, aws: Aws, config: Config) -> None:
        self._aws, self._config = aws, config
        self._namespace = config.namespace
        self._queues: dict[tuple[str, str], Queue] = {}

    # Finding.

    def topic_arn(self, topic: str, ordered: bool) -> str:
        if bound := self._config.resource(topic):
            account, name = self._locate(bound, "sns")
            return self._aws.arn("sns", name).replace(f":{self._aws.account}:", f":{account}:")
        return self._aws.arn("sns", names.topic_name(self._namespace, topic, ordered))

    def names_of(self, group: GroupSpec) -> names.GroupNames:
        return names.group_names(self._namespace, group.topic.name, group.name)

    async def queue(self, name: str, account: str | None = None) -> Queue:
        """A queue that is, or once was, there. Its URL is the same if it is made again."""
        key = (account or self._aws.account, name)
        if key not in self._queues:
            found = await self._aws.sqs(
                "get_queue_url", QueueName=name, QueueOwnerAWSAccountId=key[0]
            )
            self._queues[key] = Queue(self._aws, found["QueueUrl"])
        return self._queues[key]

    async def group_queue(self, group: GroupSpec) -> Queue:
        ordered = group.topic.ordered
        if (bound := self._config.resource(group.topic.name, group.name)) is None:
            return await self.queue(self.names_of(group).queue(ordered))
        account, name = self._locate(bound, "sqs")
        if name.endswith(FIFO) != ordered:
            raise TopicMismatch(
                f'Group "{group.name}" is bound to the {"standard" if ordered else "FIFO"} queue '
                f'{name}, so topic "{group.topic.name}" needs ordered={not ordered}.'
            )
        return await self.queue(name, account)

    def _locate(self, resource: str, service: str) -> tuple[str, str]:
        """The account and the name in an ARN, a queue's URL or a bare name."""
        region, parts = self._aws.region, resource.split(":")
        if resource.startswith("arn:"):
            if len(parts) != 6 or parts[2:4] != [service, region]:
                raise ConfigError(f"{resource} is not the ARN of {service.upper()} in {region}.")
            return parts[4], parts[5]
        *path, name = resource.rstrip("/").split("/")
        return path[-1] if path else self._aws.account, name

    async def describe(self, topic: str) -> TopicSpec | None:
        for ordered in (False,) if self._config.resource(topic) else (False, True):
            arn = self.topic_arn(topic, ordered)
            if (label := await self._label(arn)) is not None:
                spec = names.from_label(topic, label) or TopicSpec(topic)
                return replace(spec, ordered=arn.endswith(FIFO))
        return None

    async def _label(self, arn: str) -> str | None:
        try:
            found = await self._aws.sns("get_topic_attributes", TopicArn=arn)
        except NotFound:
            return None
        return found["Attributes"].get("DisplayName") or ""

    async def _subscriptions(self, topic_arn: str) -> dict[str, str]:
        """Subscription ARNs by the ARN of their queue."""
        found: dict[str, str] = {}
        page: Json = {}
        while True:
            response = await self._aws.sns(
                "list_subscriptions_by_topic", TopicArn=topic_arn, **page
            )
            for entry in response.get("Subscriptions", ()):
                if entry["SubscriptionArn"].startswith("arn:"):  # Not "Deleted" or pending.
                    found[entry["Endpoint"]] = entry["SubscriptionArn"]
            if not response.get("NextToken"):
                return found
            page = {"NextToken": response["NextToken"]}

    async def _queues_of(self, topic: str) -> list[str]:
        """The names of a topic's queues. SQS may leave out those of the last minute."""
        found: list[str] = []
        page = {"QueueNamePrefix": names.topic_stem(self._namespace, topic) + "-"}
        while True:
            response = await self._aws.sqs("list_queues", MaxResults=1000, **page)
            found += [url.rpartition("/")[2] for url in response.get("QueueUrls", ())]
            if not response.get("NextToken"):
                return found
            page["NextToken"] = response["NextToken"]

    # Making.

    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        if bound := self._config.resource(topic.name):
            arn = self.topic_arn(topic.name, topic.ordered)
            with suppress(AccessDenied):
                if await self._label(arn) is None:
                    raise NotFound(f'Topic "{topic.name}" is bound to {bound}, which is not there.')
            return replace(topic, ordered=arn.endswith(FIFO))
        if existing := await self.describe(topic.name):
            return existing
        # A plain and a FIFO topic have different names, so creating one cannot exclude the other.
        # Both first create the claim, and the settings of whoever did so first stand.
        name = names.claim_name(self._namespace, topic.name)
        claim = self._aws.arn("sns", name)
        claimed = label = await self._label(claim)
        if label is None:
            await self._create_topic(name, topic)
            if (label := await self._label(claim)) is None:
                raise Busy(f"SNS does not show the new topic {name} yet.")
        topic = names.from_label(topic.name, label) or topic
        name = names.topic_name(self._namespace, topic.name, topic.ordered)
        if claimed is None:
            await self._create_topic(name, topic)
        else:
            # Not left to the core, whose next try would find the topic there and go no further.
            restore = partial(self._restore, name, topic)
            await self._aws.persist(restore, time.monotonic() + RESTORE_SECONDS)
        return topic

    async def _create_topic(self, name: str, topic: TopicSpec) -> None:
        attributes = {"DisplayName": names.label(topic)}
        if name.endswith(FIFO):
            attributes["FifoTopic"] = "true"
        options = self._aws.options
        if options.kms_key:
            attributes["KmsMasterKeyId"] = options.kms_key
        params: Json = {"Name": name, "Attributes": attributes}
        if options.tags:
            params["Tags"] = [{"Key": key, "Value": value} for key, value in options.tags.items()]
        with suppress(Exists):
            await self._aws.sns("create_topic", **params)

    async def _restore(self, sns_name: str, topic: TopicSpec) -> None:
        """Make a topic that somebody deleted from under its groups, and reconnect them."""
        await self._create_topic(sns_name, topic)
        arn = self.topic_arn(topic.name, topic.ordered)
        for name in await self._queues_of(topic.name):
            if (group := names.group_of(name)) and name == group.queue(topic.ordered):
                await self._subscribe(arn, name, group.undelivered(topic.ordered))

    async def declare_group(self, group: GroupSpec) -> None:
        queues, ordered = self.names_of(group), group.topic.ordered
        bound = self._config.resource(group.topic.name, group.name)
        # Who feeds an existing queue is its owner's business.
        source = None if bound else self.topic_arn(group.topic.name, ordered)
        main, undelivered = queues.queue(ordered), queues.undelivered(ordered)
        wanted: dict[str, tuple[float, str | None]] = {
            queues.shelf("trial"): (group.dead_retention, None),
            queues.shelf("dead"): (group.dead_retention, None),
        }
        if source is None:
            await self.group_queue(group)
            subscribed = True
        else:
            wanted[undelivered] = (group.dead_retention, source)
            wanted[main] = (group.topic.retention, source)
            subscribed = False
            with suppress(AccessDenied):  # Another account's topic may allow only Subscribe.
                subscribed = self._aws.arn("sqs", main) in await self._subscriptions(source)
        ensured = (self._ensure_queue(name, *settings) for name, settings in wanted.items())
        if any(await together(ensured)):
            await self._await_new_queues()
        if source and not subscribed:
            await self._subscribe(source, main, undelivered)

    async def _await_new_queues(self) -> None:
        options = self._aws.options
        default = 0 if options.endpoint else 1
        await asyncio.sleep(default if options.creation_wait is None else options.creation_wait)

    async def _ensure_queue(self, name: str, retention: float, source: str | None) -> bool:
        """Make a queue that the topic `source` may send to. True if it is new."""
        self._queues.pop((self._aws.account, name), None)
        try:
            queue = await self.queue(name)
        except NotFound:
            with suppress(Exists):
                created = await self._create_queue(name, retention, source)
                self._queues[self._aws.account, name] = created
                return True
            queue = await self.queue(name)
        if source is not None:
            found = await queue.call("get_queue_attributes", AttributeNames=["Policy"])
            current = found.get("Attributes", {}).get("Policy")
            if policy := _allowing(current, source, self._aws.arn("sqs", name)):
                await queue.call("set_queue_attributes", Attributes={"Policy": policy})
        return False

    async def _create_queue(
        self, name: str, retention: float, source: str | None, tags: Json | None = None
    ) -> Queue:
        seconds = min(max(math.ceil(retention), limits.MIN_RETENTION), limits.MAX_RETENTION)
        attributes: Json = {"MessageRetentionPeriod": str(seconds)}
        if name.endswith(FIFO):
            attributes["FifoQueue"] = "true"
        if source is not None:
            attributes["Policy"] = _allowing(None, source, self._aws.arn("sqs", name))
        options = self._aws.options
        if options.kms_key:
            attributes["KmsMasterKeyId"] = options.kms_key
        else:
            attributes["SqsManagedSseEnabled"] = json.dumps(options.sqs_managed_sse)
        params: Json = {"QueueName": name, "Attributes": attributes}
        if tags := options.tags | (tags or {}):
            params["tags"] = tags
        made = await self._aws.sqs("create_queue", **params)
        return Queue(self._aws, made["QueueUrl"])

    async def _subscribe(self, topic_arn: str, queue: str, undelivered: str | None) -> str | None:
        attributes = {"RawMessageDelivery": "true"}
        if undelivered is not None:
            target = self._aws.arn("sqs", undelivered)
            attributes["RedrivePolicy"] = json.dumps({"deadLetterTargetArn": target})
        with suppress(Exists):
            response = await self._aws.sns(
                "subscribe",
                TopicArn=topic_arn,
                Protocol="sqs",
                Endpoint=self._aws.arn("sqs", queue),
                Attributes=attributes,
                ReturnSubscriptionArn=True,
            )
            return str(response["SubscriptionArn"])
        return None

    async def audit(self, topic: TopicSpec, queue: Queue) -> None:
        """Raise `NotFound` if nothing feeds the queue any more. Its polls cannot tell."""
        name = queue.url.rpartition("/")[2]
        arn = self.topic_arn(topic.name, topic.ordered)
        with suppress(AccessDenied, Busy, Disconnected, ServerFault, TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                if names.is_temporary(name):
                    await queue.call("tag_queue", Tags={ALIVE: str(int(time.time()))})
                if self._aws.arn("sqs", name) not in await self._subscriptions(arn):
                    raise NotFound(f"The queue {name} is no longer subscribed to {arn}.")

    async def create_temporary(self, group: GroupSpec) -> tuple[Queue, str | None]:
        """Make a queue and its subscription, for `delete_temporary` to remove."""
        topic = group.topic
        arn = self.topic_arn(topic.name, topic.ordered)
        await self._sweep(topic)
        # A receiver that is opened again could not have the name of its deleted queue for a minute.
        queues = names.group_names(self._namespace, topic.name, uuid.uuid4().hex)
        name = queues.temporary(topic.ordered)
        tags = {ALIVE: str(int(time.time()))}
        queue = await self._create_queue(name, topic.retention, arn, tags=tags)
        try:
            await self._await_new_queues()
            return queue, await self._subscribe(arn, name, None)
        except BaseException:
            with suppress(UnibusError, TimeoutError):
                async with asyncio.timeout(1):
                    await self.delete_temporary(queue, None)
            raise

    # Removing.

    async def delete_temporary(self, queue: Queue, subscription: str | None) -> None:
        if subscription is not None:
            with suppress(NotFound):
                await self._aws.sns("unsubscribe", SubscriptionArn=subscription)
        await queue.call("delete_queue")

    async def _sweep(self, topic: TopicSpec) -> None:
        """Remove the temporary queues of processes that died. SQS has no queue that expires."""
        for name in filter(names.is_temporary, await self._queues_of(topic.name)):
            with suppress(NotFound):
                tags = (await (await self.queue(name)).call("list_queue_tags")).get("Tags", {})
                del self._queues[self._aws.account, name]
                alive = tags.get(ALIVE, "")
                if alive.isdecimal() and int(alive) < time.time() - ABANDONED_SECONDS:
                    await self._delete(topic.name, name, {name})

    async def delete_group(self, topic: str, group: str) -> None:
        queues = names.group_names(self._namespace, topic, group)
        await self._delete(topic, queues.stem, set(queues.all()))

    async def delete_topic(self, topic: str) -> None:
        prefix = names.topic_stem(self._namespace, topic) + "-"
        queues = await self._unsubscribe(topic, prefix, set(await self._queues_of(topic)))
        # The topic goes before the queues. A live worker declares its group again as soon as its
        # queue is gone, and would otherwise subscribe to a topic that is about to vanish.
        if not self._config.resource(topic):
            claim = self._aws.arn("sns", names.claim_name(self._namespace, topic))
            for arn in (self.topic_arn(topic, False), self.topic_arn(topic, True), claim):
                with suppress(NotFound):
                    await self._aws.sns("delete_topic", TopicArn=arn)
        await self._delete_queues(queues)

    async def _delete(self, topic: str, prefix: str, queues: set[str]) -> None:
        await self._delete_queues(await self._unsubscribe(topic, prefix, queues))

    async def _unsubscribe(self, topic: str, prefix: str, queues: set[str]) -> set[str]:
        """Unsubscribe the queues whose names start so, and return them with `queues`."""
        subscriptions: dict[str, str] = {}
        for arn in {self.topic_arn(topic, False), self.topic_arn(topic, True)}:
            with suppress(NotFound):
                subscriptions |= await self._subscriptions(arn)
        for endpoint, subscription in subscriptions.items():
            if endpoint.startswith(self._aws.arn("sqs", prefix)):
                name = endpoint.rpartition(":")[2]
                queues.update(group.all() if (group := names.group_of(name)) else [name])
                with suppress(NotFound):
                    await self._aws.sns("unsubscribe", SubscriptionArn=subscription)
        return queues

    async def _delete_queues(self, queues: set[str]) -> None:
        for name in sorted(queues):
            with suppress(NotFound):
                await (await self.queue(name)).call("delete_queue")
            self._queues.pop((self._aws.account, name), None)


def _allowing(policy: str | None, topic_arn: str, queue_arn: str) -> str | None:
    """The queue's policy with a statement that lets the topic send, or None if it has that."""
    document: Json = json.loads(policy) if policy else {"Version": "2012-10-17"}
    statements = document.get("Statement", [])
    if isinstance(statements, dict):
        statements = [statements]
    sid = "unibus" + digest(topic_arn)
    if any(statement.get("Sid") == sid for statement in statements):
        return None
    ours = {
        "Sid": sid,
        "Effect": "Allow",
        "Principal": {"Service": "sns.amazonaws.com"},
        "Action": "sqs:SendMessage",
        "Resource": queue_arn,
        "Condition": {"ArnEquals": {"aws:SourceArn": topic_arn}},
    }
    return json.dumps(document | {"Statement": [*statements, ours]})
