"""Making, checking and removing topics, queues and subscriptions."""

import asyncio
import json
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from unibus.driver import (
    AccessDenied,
    Busy,
    Config,
    Disconnected,
    GroupSpec,
    Header,
    NotFound,
    Resource,
    SideQueue,
    TopicSpec,
    Transport,
    UnibusError,
    gather_all,
    uninterrupted,
)
from unibus_sqs import early, limits, names, plan, probe
from unibus_sqs.client.aws import ANSWER_SECONDS, Aws
from unibus_sqs.client.queues import HIDDEN, READY, Queue
from unibus_sqs.document import Document
from unibus_sqs.errors import DeletedRecently, Exists, Invalid, ServerFault, repeatable
from unibus_sqs.lookup import RETENTION, Lookup
from unibus_sqs.names import FIFO
from unibus_sqs.settings import SqsOptions, region_of
from unibus_sqs.wire import Json

# A temporary queue carries the time of its owner's last sign of life in this tag.
ALIVE = "unibus-alive"
ABANDONED_SECONDS = 3600
RESTORE_SECONDS = 20
HEIR = "unibus-heir"


class Topology(Transport):
    """The half of the transport that is about resources."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        prefix = names.namespace_prefix(config.namespace)
        self._aws = aws = Aws(region_of(config.url), config.options_as(SqsOptions), prefix)
        self._lookup = Lookup(aws, config)
        self._bindings = self._lookup.bindings
        self._namespace, self._notices = config.namespace, config.notices
        wait = aws.options.creation_wait
        self._creation_wait = (0 if aws.options.endpoint else 1) if wait is None else wait
        self._sns_lag = 0 if aws.options.endpoint else 5
        """Seconds that SNS is given to act on a subscription, or deliver what it has accepted."""

    # Planning.

    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        return self.plan_topic(target) if isinstance(target, TopicSpec) else self.plan_group(target)

    def plan_topic(self, topic: TopicSpec) -> list[Resource]:
        if self._bindings.topic(topic.name):
            return []
        by_key = self._lookup.by_key(topic.name)
        label = names.label(topic, by_key)
        purposes = {
            names.topic_name(self._namespace, topic.name, topic.ordered, by_key): (
                f'messages; display name "{label}"'
            ),
            names.claim_name(self._namespace, topic.name): (
                "settles which of two first declarations stands"
            ),
        }
        return [
            Resource("SNS topic", name, purpose, plan.topic(self._aws, name, label))
            for name, purpose in purposes.items()
        ]

    def plan_group(self, group: GroupSpec) -> list[Resource]:
        """In an order in which they can be created."""
        topic, queues, source = group.topic, self._lookup.names_of(group), self._source(group)
        found = [
            Resource("SQS queue", name, purpose, params)
            for name, (params, purpose) in self._side_queues(group).items()
        ]
        if source is None:
            return found
        main, undelivered = queues.queue(topic.ordered), queues.undelivered(topic.ordered)
        queue = plan.queue(self._aws, main, plan.queue_retention(topic), source)
        subscription = plan.subscription(self._aws, source, main, undelivered)
        return [
            Resource("SQS queue", main, "messages and retries", queue),
            *found,
            Resource("SNS subscription", main, "raw delivery, with redrive", subscription),
        ]

    def _source(self, group: GroupSpec) -> str | None:
        """The topic to subscribe a group to. Who feeds a bound queue is its owner's business."""
        if self._bindings.group(group):
            return None
        return self._lookup.planned_arn(group.topic.name, group.topic.ordered)

    def _side_queues(self, group: GroupSpec) -> dict[str, tuple[Json, str]]:
        queues, has_dead = self._lookup.names_of(group), bool(self._bindings.dead_letters(group))
        return plan.side_queues(self._aws, group, queues, self._source(group), has_dead)

    # Making.

    @repeatable
    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        lookup = self._lookup
        if bound := self._bindings.topic(topic.name):
            if bound.service == "sqs":
                return await lookup.as_queue_has_it(topic, bound)
            arn = await lookup.topic_arn(topic.name, topic.ordered)
            with suppress(AccessDenied):
                if await lookup.label(arn) is None:
                    raise NotFound(
                        f"Topic {bound.binding}, and there is no such SNS topic. To bind it to a "
                        "queue, give the queue's URL or ARN."
                    )
            return replace(topic, ordered=arn.endswith(FIFO))
        if existing := await lookup.describe(topic.name):
            if topic.keeps_early:
                await self._subscribe_early(existing)
            return existing
        # A plain and a FIFO topic have different names, so creating one cannot exclude the other.
        # Both first create the claim, and the settings of whoever did so first stand.
        name = names.claim_name(self._namespace, topic.name)
        claim = self._aws.arn("sns", name)
        claimed = label = await lookup.label(claim)
        if label is None:
            by_key = self._aws.options.message_group == "key"
            await self._create_topic(name, names.label(topic, by_key))
            if (label := await lookup.label(claim)) is None:
                raise Busy(f"SNS does not show the new topic {name} yet.")
        keeps_early = topic.keeps_early
        topic, by_key = names.from_label(topic.name, label) or topic, names.is_by_key(label)
        lookup.seen_by_key[topic.name] = by_key
        name = names.topic_name(self._namespace, topic.name, topic.ordered, by_key)
        label = names.label(topic, by_key)
        # With a claim and no topic, either its maker is slow or dead, or the topic was deleted.
        if keeps_early and topic.durable and (claimed is None or not await self._has_groups(topic)):
            source = await lookup.topic_arn(topic.name, topic.ordered)
            queue = plan.queue(self._aws, self._early(topic), plan.queue_retention(topic), source)
            with suppress(AccessDenied, DeletedRecently):
                await self._ensure_queues([queue])
        if claimed is None:
            await self._create_topic(name, label)
        else:
            # Not left to the core, whose next try would find the topic there and go no further.
            restore = partial(self._restore, name, label, topic)
            await self._aws.persist(restore, time.monotonic() + RESTORE_SECONDS)
        if keeps_early:
            await self._subscribe_early(topic)
        return topic

    async def _has_groups(self, topic: TopicSpec) -> bool:
        return any(map(names.group_of, await self._lookup.queues_of(topic.name)))

    @repeatable
    async def update_topic(self, topic: TopicSpec) -> None:
        aws, lookup = self._aws, self._lookup
        retention = plan.queue(aws, "", plan.queue_retention(topic))["Attributes"][RETENTION]
        for name in await lookup.queues_of(topic.name):
            if names.group_of(name) or name == self._early(topic):
                with suppress(NotFound):
                    queue = await lookup.queue(name)
                    await queue.call("set_queue_attributes", Attributes={RETENTION: retention})
        label = names.label(topic, lookup.by_key(topic.name))
        claim = aws.arn("sns", names.claim_name(self._namespace, topic.name))
        for arn in (claim, await lookup.topic_arn(topic.name, topic.ordered)):
            change = {"AttributeName": "DisplayName", "AttributeValue": label}
            await aws.sns("set_topic_attributes", TopicArn=arn, **change)

    # Early messages.

    def _early(self, topic: TopicSpec) -> str:
        return names.early_queue(self._namespace, topic.name, topic.ordered)

    async def _subscribe_early(self, topic: TopicSpec) -> None:
        with suppress(NotFound, AccessDenied):
            queue = await self._lookup.existing(self._early(topic))
            source = await self._lookup.topic_arn(topic.name, topic.ordered)
            await self._subscribe(source, queue.name, None)
            await asyncio.sleep(self._sns_lag)

    @repeatable
    async def count_early(self, topic: TopicSpec) -> int | None:
        if not self._bindings.topic(topic.name):
            with suppress(NotFound):
                counts = await (await self._lookup.existing(self._early(topic))).counts()
                return counts[READY] + counts[HIDDEN]
        return None

    @repeatable
    async def hand_over(self, topic: TopicSpec, groups: Sequence[GroupSpec]) -> None:
        # Only order needs a group to be subscribed after it has the early messages.
        await gather_all(self.declare_group(g, subscribe=not topic.ordered) for g in groups)
        fed = [group for group in groups if not self._bindings.group(group)]
        heirs = {self._lookup.names_of(group).queue(topic.ordered) for group in fed}
        try:
            await self._empty_early(topic, heirs)
        except NotFound:
            if await self.count_early(topic) is not None:
                raise
            await gather_all(map(self.declare_group, fed))  # Another process has finished.

    async def _empty_early(self, topic: TopicSpec, heirs: set[str]) -> None:
        aws, lookup = self._aws, self._lookup
        kept = await lookup.queue(self._early(topic))
        arn = await lookup.topic_arn(topic.name, topic.ordered)
        # There is no lock. Of two that race, at least one sees the other's tags, and feeds both.
        if heirs:
            with suppress(AccessDenied, Invalid):
                await kept.call("tag_queue", Tags=dict.fromkeys(heirs, HEIR))
                tags = (await kept.call("list_queue_tags")).get("Tags", {})
                heirs = heirs | {name for name, value in tags.items() if value == HEIR}
        queues = await gather_all(map(lookup.queue, sorted(heirs)))
        if topic.ordered:
            await early.catch_up(kept, queues)
            own = filter(None, map(names.group_of, heirs))
            await gather_all(self._subscribe(arn, g.queue(True), g.undelivered(True)) for g in own)
            await asyncio.sleep(self._sns_lag)
        if subscription := await self._subscribe(arn, kept.name, None):  # A listing is throttled.
            with suppress(NotFound):
                await aws.sns("unsubscribe", SubscriptionArn=subscription)
        await early.drain(kept, queues, self._sns_lag)
        await self._delete_queues(topic.name, {kept.name})

    async def _create_topic(self, name: str, label: str) -> None:
        with suppress(Exists):
            await self._aws.sns("create_topic", **plan.topic(self._aws, name, label))

    async def _restore(self, sns_name: str, label: str, topic: TopicSpec) -> None:
        """Make a topic that somebody deleted from under its groups, and reconnect them."""
        await self._create_topic(sns_name, label)
        arn = await self._lookup.topic_arn(topic.name, topic.ordered)
        for name in await self._lookup.queues_of(topic.name):
            if (group := names.group_of(name)) and name == group.queue(topic.ordered):
                await self._subscribe(arn, name, group.undelivered(topic.ordered))

    @repeatable
    async def declare_group(self, group: GroupSpec, *, subscribe: bool = True) -> None:
        aws, lookup, topic = self._aws, self._lookup, group.topic
        bound, dead = self._bindings.group(group), self._bindings.dead_letters(group)
        await gather_all(lookup.existing(address) for address in (bound, dead) if address)
        if bound:
            await self._ensure_queues([params for params, _ in self._side_queues(group).values()])
            return
        source, queues = await lookup.topic_arn(topic.name, topic.ordered), lookup.names_of(group)
        main, undelivered = queues.queue(topic.ordered), queues.undelivered(topic.ordered)
        prober = probe.topic_arn(aws, main)
        wanted = [plan.queue(aws, main, plan.queue_retention(topic), source, prober)]
        wanted += [params for params, _ in self._side_queues(group).values()]
        # Before anything is made, so that a topic that is gone gets no queues.
        subscribed = await self._is_subscribed(source, main)
        policy = (await self._ensure_queues(wanted, source))[main]
        is_new = plan.allows(policy, prober)
        # A fleet that restarts must not fail for want of a listing. Each worker's audit follows.
        if subscribe and not subscribed and (is_new or subscribed is False):
            await self._subscribe(source, main, undelivered)
        if is_new:
            await self._prove(group, await lookup.queue(main))

    async def _is_subscribed(self, topic_arn: str, queue: str) -> bool | None:
        """None if SNS is throttling listings."""
        try:
            return self._aws.arn("sqs", queue) in await self._lookup.subscriptions(topic_arn)
        except AccessDenied:  # Another account's topic may allow only Subscribe.
            return False
        except Busy:
            return None

    async def _prove(self, group: GroupSpec, queue: Queue) -> None:
        try:
            await probe.prove(queue)
        except AccessDenied as error:
            text = f"Cannot prove that SNS delivers to the new queue {queue.name}. {error}"
            self._notices.warn(group, "unproven", text)
        else:
            self._notices.clear(group, "unproven")

    async def _ensure_queues(
        self, wanted: list[Json], source: str | None = None
    ) -> dict[str, str | None]:
        """Make the queues that are missing. Returns the policy of each that `source` feeds."""
        found = await gather_all(self._ensure_queue(params, source) for params in wanted)
        if any(is_new for is_new, _ in found):
            await asyncio.sleep(self._creation_wait)
        return {p["QueueName"]: policy for p, (_, policy) in zip(wanted, found, strict=True)}

    async def _ensure_queue(self, params: Json, source: str | None) -> tuple[bool, str | None]:
        name, policy = params["QueueName"], params["Attributes"].get("Policy")
        try:
            queue = await self._lookup.existing(name)
        except NotFound:
            with suppress(Exists):
                made = await self._aws.sqs("create_queue", **params)
                self._lookup.remember(name, made["QueueUrl"])
                if name.endswith(names.NOTES):  # A receive from an empty queue would wait.
                    await Document(await self._lookup.queue(name)).save({})
                return True, policy
            queue = await self._lookup.queue(name)
        if source and policy:
            policy = (await queue.attributes("Policy")).get("Policy")
            if not plan.allows(policy, source):
                policy = plan.allowing(policy, source, self._aws.arn("sqs", name))
                await queue.call("set_queue_attributes", Attributes={"Policy": policy})
        return False, policy

    async def _subscribe(self, topic_arn: str, queue: str, undelivered: str | None) -> str | None:
        params = plan.subscription(self._aws, topic_arn, queue, undelivered)
        with suppress(Exists):
            response = await self._aws.sns("subscribe", **params, ReturnSubscriptionArn=True)
            return str(response["SubscriptionArn"])
        return None

    async def create_temporary(self, group: GroupSpec) -> tuple[Queue, str | None]:
        """Make a queue and its subscription, for `delete_temporary` to remove."""
        aws, topic = self._aws, group.topic
        arn = await self._lookup.topic_arn(topic.name, topic.ordered)
        await self._sweep(topic)
        # A receiver that is opened again could not have the name of its deleted queue for a minute.
        queues = names.group_names(self._namespace, topic.name, uuid.uuid4().hex)
        name = queues.temporary(topic.ordered)
        params = plan.queue(aws, name, plan.queue_retention(topic), arn, probe.topic_arn(aws, name))
        params["tags"] = aws.options.tags | {ALIVE: str(int(time.time()))}
        try:
            queue = Queue(aws, (await aws.sqs("create_queue", **params))["QueueUrl"])
            await asyncio.sleep(self._creation_wait)
            subscription = await self._subscribe(arn, name, None)
            if group.addressed:
                policy = json.dumps({Header.ROUTE: [{"exists": False}, group.name]})
                given = {"SubscriptionArn": subscription, "AttributeName": "FilterPolicy"}
                with suppress(UnibusError):  # Past SNS's quota of filters, it gets everything.
                    await aws.sns("set_subscription_attributes", AttributeValue=policy, **given)
            with suppress(AccessDenied):
                await probe.prove(queue)
            return queue, subscription
        except BaseException:
            await uninterrupted(self._undo_temporary(topic.name, name))
            raise

    # Checking.

    @repeatable
    async def describe(self, topic: str) -> TopicSpec | None:
        return await self._lookup.describe(topic)

    async def verify(self, group: GroupSpec) -> None:
        """Raise `NotFound` if a side queue is missing, before a message first needs it."""
        side_queues = (SideQueue(group, "dead"), SideQueue(group, "trial"))
        await gather_all(self._lookup.existing(self._lookup.side_address(s)) for s in side_queues)

    async def audit(self, topic: TopicSpec, queue: Queue) -> None:
        """Raise `NotFound` if nothing feeds the queue any more. Its polls cannot tell."""
        lookup = self._lookup
        with suppress(AccessDenied, Busy, Disconnected, ServerFault, TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                if names.is_temporary(queue.name):
                    await queue.call("tag_queue", Tags={ALIVE: str(int(time.time()))})
                fed = await lookup.on_topic(topic, lambda arn, _: lookup.subscriptions(arn))
                if self._aws.arn("sqs", queue.name) not in fed:
                    arn = lookup.planned_arn(topic.name, topic.ordered)
                    raise NotFound(f"The queue {queue.name} is not subscribed to {arn}.")

    async def advise_on_topic(self, topic: TopicSpec) -> list[str]:
        if not topic.ordered or self._aws.options.message_group != "key":
            return []
        await self._lookup.describe(topic.name)
        if self._lookup.by_key(topic.name):
            return []
        return [
            f'The message groups of "{topic.name}" are its partitions, so a failing key holds '
            "up others. To move it to keys, see docs/backends/sqs.md; to keep it, set "
            "message_group=partition."
        ]

    @repeatable
    async def advise(self, target: TopicSpec | GroupSpec) -> Sequence[str]:
        if isinstance(group := target, TopicSpec):
            return await self.advise_on_topic(group)
        lookup, advice = self._lookup, []
        queue = await lookup.queue(lookup.group_address(group))
        dead = await lookup.queue(lookup.side_address(SideQueue(group)))
        found, dead_has = await gather_all([queue.attributes("All"), dead.attributes("All")])
        for name, has in ((queue.name, found), (dead.name, dead_has)):
            if int(has.get("MaximumMessageSize", limits.QUEUE_BYTES)) < limits.QUEUE_BYTES:
                advice.append(
                    f"Set MaximumMessageSize of {name} to {limits.QUEUE_BYTES}, so that the "
                    "largest message has room for the headers of a retry or a dead letter."
                )
        needed = int(plan.queue_retention(group.topic))
        if not self._bindings.group(group) and int(found.get(RETENTION, needed)) < needed:
            advice.append(
                f"Set {RETENTION} of {queue.name} to {needed}, so that a delayed message is kept "
                "for the topic's retention after it is due."
            )
        needed = int(min(group.dead_retention, limits.MAX_RETENTION))
        if int(dead_has.get(RETENTION, needed)) < needed:
            advice.append(f"Dead letters expire early. Set {RETENTION} of {dead.name} to {needed}.")
        if queue.fifo and found.get("FifoThroughputLimit") == "perQueue":
            advice.append(
                f"{queue.name} allows 300 calls a second. To lift that, set DeduplicationScope "
                "to messageGroup and FifoThroughputLimit to perMessageGroupId."
            )
        if receives := json.loads(found.get("RedrivePolicy") or "{}").get("maxReceiveCount"):
            advice.append(
                f"SQS itself moves a message out of {queue.name} after {receives} receives, and a "
                "restart of a worker can count as one. Keep maxReceiveCount at 10 or more, and "
                f'bind "{group.topic.name}/{group.name}/dead" to that dead-letter queue.'
            )
        return advice

    # Removing.

    async def delete_temporary(self, queue: Queue, subscription: str | None) -> None:
        if subscription is not None:
            with suppress(NotFound):
                await self._aws.sns("unsubscribe", SubscriptionArn=subscription)
        await queue.call("delete_queue")

    async def _undo_temporary(self, topic: str, name: str) -> None:
        # What this misses, such as a creation that is still on its way, is swept later.
        with suppress(UnibusError, TimeoutError):
            async with asyncio.timeout(probe.CLEAN_UP_SECONDS):
                await self._delete(topic, name, {name})

    async def _sweep(self, topic: TopicSpec) -> None:
        """Remove the temporary queues of processes that died. SQS has no queue that expires."""
        for name in filter(names.is_temporary, await self._lookup.queues_of(topic.name)):
            with suppress(NotFound):
                queue = await self._lookup.queue(name)
                self._lookup.forget(name)
                alive = (await queue.call("list_queue_tags")).get("Tags", {}).get(ALIVE, "")
                if alive.isdecimal() and int(alive) < time.time() - ABANDONED_SECONDS:
                    await self._delete(topic.name, name, {name})

    @repeatable
    async def delete_group(self, topic: str, group: str) -> None:
        queues = names.group_names(self._namespace, topic, group)
        await self._delete(topic, queues.stem, set(queues.all()))

    @repeatable
    async def delete_topic(self, topic: str) -> None:
        prefix = names.topic_stem(self._namespace, topic) + "-"
        queues = await self._unsubscribe(topic, prefix, set(await self._lookup.queues_of(topic)))
        # The topic goes before the queues. A live worker declares its group again as soon as its
        # queue is gone, and would otherwise subscribe to a topic that is about to vanish.
        if not self._bindings.topic(topic):
            arns = await self._possible_arns(topic)
            for arn in (*arns, self._aws.arn("sns", names.claim_name(self._namespace, topic))):
                with suppress(NotFound):
                    await self._aws.sns("delete_topic", TopicArn=arn)
        self._lookup.seen_by_key.pop(topic, None)
        await self._delete_queues(topic, queues)

    async def _possible_arns(self, topic: str) -> list[str]:
        if self._bindings.topic_queue(topic):
            return []
        return list(await self._lookup.possible_arns(topic))

    async def _delete(self, topic: str, prefix: str, queues: set[str]) -> None:
        await self._delete_queues(topic, await self._unsubscribe(topic, prefix, queues))

    async def _unsubscribe(self, topic: str, prefix: str, queues: set[str]) -> set[str]:
        """Unsubscribe the queues whose names start so, and return them with `queues`."""
        subscriptions: dict[str, str] = {}
        for arn in await self._possible_arns(topic):
            with suppress(NotFound):
                subscriptions |= await self._lookup.subscriptions(arn)
        for endpoint, subscription in subscriptions.items():
            if endpoint.startswith(self._aws.arn("sqs", prefix)):
                name = endpoint.rpartition(":")[2]
                queues.update(group.all() if (group := names.group_of(name)) else [name])
                with suppress(NotFound):
                    await self._aws.sns("unsubscribe", SubscriptionArn=subscription)
        return queues

    async def _delete_queues(self, topic: str, queues: set[str]) -> None:
        for name in sorted(queues):
            with suppress(NotFound):
                await (await self._lookup.queue(name)).call("delete_queue")
                was_fed = names.group_of(name) or names.is_temporary(name)
                if was_fed and not self._bindings.topic_queue(topic):
                    await probe.remove_topic(self._aws, name)  # A killed process leaves it.
            self._lookup.forget(name)
