"""Making, checking and removing topics, queues and subscriptions."""

import asyncio
import json
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from unibus.driver import Config, GroupSpec, Header, Resource, SideQueue, TopicSpec, Transport
from unibus.driver.tasks import gather_all
from unibus.errors import AccessDenied, Busy, Disconnected, NotFound, UnibusError
from unibus_sqs import document, limits, names, plan, probe
from unibus_sqs.client.aws import ANSWER_SECONDS, Aws, Queue
from unibus_sqs.client.errors import DeletedRecently, Invalid
from unibus_sqs.lookup import RETENTION, Lookup
from unibus_sqs.names import FIFO
from unibus_sqs.settings import SqsOptions, region_of
from unibus_sqs.wire import Json

# A temporary queue carries the time of its owner's last sign of life in this tag.
ALIVE = "unibus-alive"
ABANDONED_SECONDS = 3600
RESTORE_SECONDS = 20
CATCH_UP_ROUNDS = 5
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
        if isinstance(topic := target, GroupSpec):
            return self._plan_group(topic)
        if self._bindings.topic(topic.name):
            return []
        by_key = self._lookup.by_key(topic.name)
        label = names.label(topic, by_key)
        main = names.topic_name(self._namespace, topic.name, topic.ordered, by_key)
        claim = names.claim_name(self._namespace, topic.name)
        purposes = {
            main: f'messages; display name "{label}"',
            claim: "settles which of two first declarations stands",
        }
        return [
            Resource("SNS topic", name, purpose, plan.topic(self._aws, name, label))
            for name, purpose in purposes.items()
        ]

    def _plan_group(self, group: GroupSpec) -> list[Resource]:
        source = None  # Who feeds a bound queue is its owner's business.
        if not self._bindings.group(group):
            source = self._lookup.planned_arn(group.topic.name, group.topic.ordered)
        has_dead = bool(self._bindings.dead_letters(group))
        return plan.group(self._aws, group, self._lookup.names_of(group), source, has_dead)

    # Making.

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
            await probe.create_topic(self._aws, name, names.label(topic, by_key))
            if (label := await lookup.label(claim)) is None:
                raise Busy(f"SNS does not show the new topic {name} yet.")
        keeps_early = topic.keeps_early
        topic, by_key = names.from_label(topic.name, label) or topic, names.is_by_key(label)
        lookup.seen_by_key[topic.name] = by_key
        name = names.topic_name(self._namespace, topic.name, topic.ordered, by_key)
        label = names.label(topic, by_key)
        # With a claim and no topic, either its maker is slow or dead, or the topic was deleted.
        queues = await lookup.queues_of(topic.name) if keeps_early and claimed is not None else []
        if keeps_early and topic.durable and not any(map(names.group_of, queues)):
            source = await lookup.topic_arn(topic.name, topic.ordered)
            queue = plan.topic_queue(self._aws, self._early(topic), topic, source)
            with suppress(AccessDenied, DeletedRecently):
                await self._ensure_queues([queue])
        if claimed is None:
            await probe.create_topic(self._aws, name, label)
        else:
            # Not left to the core, whose next try would find the topic there and go no further.
            restore = partial(self._restore, name, label, topic)
            await self._aws.persist(restore, time.monotonic() + RESTORE_SECONDS)
        if keeps_early:
            await self._subscribe_early(topic)
        return topic

    async def update_topic(self, topic: TopicSpec) -> None:
        aws, lookup = self._aws, self._lookup
        retention = plan.topic_queue(aws, "", topic)["Attributes"][RETENTION]
        for name in await lookup.queues_of(topic.name):
            if names.group_of(name) or name == self._early(topic):
                with suppress(NotFound):
                    await (await lookup.queue(name)).set(MessageRetentionPeriod=retention)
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
            await probe.subscribe(self._aws, source, queue.name)
            await asyncio.sleep(self._sns_lag)

    async def count_early(self, topic: TopicSpec) -> int | None:
        if not self._bindings.topic(topic.name):
            with suppress(NotFound):
                return await (await self._lookup.existing(self._early(topic))).size()
        return None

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
            # Until none is left, or it is plain that publishers keep ahead.
            for _ in range(CATCH_UP_ROUNDS):
                if not (left := await kept.size()):
                    break
                while left > 0:
                    moved = await kept.move(queues, 1)
                    left = left - moved if moved else await kept.size()
            own = filter(None, map(names.group_of, heirs))
            await gather_all(self._feed(arn, group, True) for group in own)
            await asyncio.sleep(self._sns_lag)
        await self._end(await probe.subscribe(aws, arn, kept.name))  # A listing is throttled.
        # Also what SNS still delivers, and what a process held when it died.
        wait = self._sns_lag
        while await kept.move(queues, wait) or await kept.size():
            wait = max(wait, 1)
        await self._delete_queues(topic.name, {kept.name})

    async def _restore(self, sns_name: str, label: str, topic: TopicSpec) -> None:
        """Make a topic that somebody deleted from under its groups, and reconnect them."""
        await probe.create_topic(self._aws, sns_name, label)
        arn = await self._lookup.topic_arn(topic.name, topic.ordered)
        for name in await self._lookup.queues_of(topic.name):
            if (group := names.group_of(name)) and name == group.queue(topic.ordered):
                await self._feed(arn, group, topic.ordered)

    async def _feed(self, arn: str, group: names.GroupNames, ordered: bool) -> None:
        await probe.subscribe(self._aws, arn, group.queue(ordered), group.undelivered(ordered))

    async def declare_group(self, group: GroupSpec, *, subscribe: bool = True) -> None:
        aws, lookup, topic = self._aws, self._lookup, group.topic
        bound, dead = self._bindings.group(group), self._bindings.dead_letters(group)
        await gather_all(lookup.existing(address) for address in (bound, dead) if address)
        source = None if bound else await lookup.topic_arn(topic.name, topic.ordered)
        wanted = [dict(r.settings) for r in self._plan_group(group) if r.kind == plan.QUEUE]
        if source is None:
            await self._ensure_queues(wanted)
            return
        main = wanted[0]["QueueName"]
        wanted[0] = plan.topic_queue(aws, main, topic, source, prober := probe.topic_arn(aws, main))
        # Before anything is made, so that a topic that is gone gets no queues.
        subscribed = None  # Unknown, if SNS is throttling listings.
        with suppress(Busy):
            try:
                subscribed = aws.arn("sqs", main) in await lookup.subscriptions(source)
            except AccessDenied:  # Another account's topic may allow only Subscribe.
                subscribed = False
        is_new = plan.allows(await self._ensure_queues(wanted, source), prober)
        # A fleet that restarts must not fail for want of a listing. Each worker's audit follows.
        if subscribe and not subscribed and (is_new or subscribed is False):
            await self._feed(source, lookup.names_of(group), topic.ordered)
        if is_new:
            try:
                await probe.prove(await lookup.queue(main))
                self._notices.clear(group, "unproven")
            except AccessDenied as error:
                text = f"Cannot prove that SNS delivers to the new queue {main}. {error}"
                self._notices.warn(group, "unproven", text)

    async def _ensure_queues(self, wanted: list[Json], source: str | None = None) -> str | None:
        """Make the queues that are missing. Returns the first's policy, if `source` feeds it."""
        found = await gather_all(self._ensure_queue(params, source) for params in wanted)
        if any(is_new for is_new, _ in found):
            await asyncio.sleep(self._creation_wait)
        return found[0][1]

    async def _ensure_queue(self, params: Json, source: str | None) -> tuple[bool, str | None]:
        name, policy = params["QueueName"], params["Attributes"].get("Policy")
        try:
            queue = await self._lookup.existing(name)
        except NotFound:
            if await document.create_queue(self._lookup, params):
                return True, policy
            queue = await self._lookup.queue(name)
        if source and policy and not plan.allows(policy := await queue.policy(), source):
            policy = plan.allowing(policy, source, self._aws.arn("sqs", name))
            await queue.set(Policy=policy)
        return False, policy

    async def create_temporary(self, group: GroupSpec) -> tuple[Queue, str | None]:
        """Make a queue and its subscription, for `delete_temporary` to remove."""
        aws, topic = self._aws, group.topic
        arn = await self._lookup.topic_arn(topic.name, topic.ordered)
        await self._sweep(topic)
        # A receiver that is opened again could not have the name of its deleted queue for a minute.
        queues = names.group_names(self._namespace, topic.name, uuid.uuid4().hex)
        name = queues.temporary(topic.ordered)
        params = plan.topic_queue(aws, name, topic, arn, probe.topic_arn(aws, name))
        params["tags"] = aws.options.tags | {ALIVE: str(int(time.time()))}
        try:
            queue = Queue(aws, (await aws.sqs("create_queue", **params))["QueueUrl"])
            await asyncio.sleep(self._creation_wait)
            subscription = await probe.subscribe(aws, arn, name)
            if group.addressed:
                policy = json.dumps({Header.ROUTE: [{"exists": False}, group.name]})
                given = {"SubscriptionArn": subscription, "AttributeName": "FilterPolicy"}
                with suppress(UnibusError):  # Past SNS's quota of filters, it gets everything.
                    await aws.sns("set_subscription_attributes", AttributeValue=policy, **given)
            with suppress(AccessDenied):
                await probe.prove(queue)
            return queue, subscription
        except BaseException:
            # What this misses, such as a creation that is still on its way, is swept later.
            await probe.clean_up(self._delete(topic.name, name, {name}))
            raise

    # Checking.

    async def describe(self, topic: str) -> TopicSpec | None:
        return await self._lookup.describe(topic)

    async def audit(self, topic: TopicSpec, queue: Queue) -> None:
        """Raise `NotFound` if nothing feeds the queue any more. Its polls cannot tell."""
        lookup = self._lookup
        with suppress(AccessDenied, Busy, Disconnected, TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS):
                if names.is_temporary(queue.name):
                    await queue.call("tag_queue", Tags={ALIVE: str(int(time.time()))})
                fed = await lookup.on_topic(topic, lambda arn, _: lookup.subscriptions(arn))
                if self._aws.arn("sqs", queue.name) not in fed:
                    arn = lookup.planned_arn(topic.name, topic.ordered)
                    raise NotFound(f"The queue {queue.name} is not subscribed to {arn}.")

    async def _advise_on_topic(self, topic: TopicSpec) -> list[str]:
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

    async def advise(self, target: TopicSpec | GroupSpec) -> Sequence[str]:
        if isinstance(group := target, TopicSpec):
            return await self._advise_on_topic(group)
        lookup, advice = self._lookup, []
        queue = await lookup.queue(group)
        dead = await lookup.queue(SideQueue(group))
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

    async def _end(self, subscription: str | None) -> None:
        if subscription is not None:
            with suppress(NotFound):
                await self._aws.sns("unsubscribe", SubscriptionArn=subscription)

    async def delete_temporary(self, queue: Queue, subscription: str | None) -> None:
        await self._end(subscription)
        await queue.call("delete_queue")

    async def _sweep(self, topic: TopicSpec) -> None:
        """Remove the temporary queues of processes that died. SQS has no queue that expires."""
        for name in filter(names.is_temporary, await self._lookup.queues_of(topic.name)):
            with suppress(NotFound):
                queue = await self._lookup.queue(name)
                self._lookup.forget(name)
                alive = (await queue.call("list_queue_tags")).get("Tags", {}).get(ALIVE, "")
                if alive.isdecimal() and int(alive) < time.time() - ABANDONED_SECONDS:
                    await self._delete(topic.name, name, {name})

    async def delete_group(self, topic: str, group: str) -> None:
        queues = names.group_names(self._namespace, topic, group)
        await self._delete(topic, queues.stem, set(queues.all()))

    async def delete_topic(self, topic: str) -> None:
        prefix = names.topic_stem(self._namespace, topic) + "-"
        queues = await self._unsubscribe(topic, prefix, set(await self._lookup.queues_of(topic)))
        # The topic goes before the queues. A live worker declares its group again as soon as its
        # queue is gone, and would otherwise subscribe to a topic that is about to vanish.
        if not self._bindings.topic(topic):
            arns = await self._lookup.possible_arns(topic)
            for arn in (*arns, self._aws.arn("sns", names.claim_name(self._namespace, topic))):
                with suppress(NotFound):
                    await self._aws.sns("delete_topic", TopicArn=arn)
        self._lookup.seen_by_key.pop(topic, None)
        await self._delete_queues(topic, queues)

    async def _delete(self, topic: str, prefix: str, queues: set[str]) -> None:
        await self._delete_queues(topic, await self._unsubscribe(topic, prefix, queues))

    async def _unsubscribe(self, topic: str, prefix: str, queues: set[str]) -> set[str]:
        """Unsubscribe the queues whose names start so, and return them with `queues`."""
        subscriptions: dict[str, str] = {}
        is_queue = self._bindings.topic_queue(topic)
        for arn in () if is_queue else await self._lookup.possible_arns(topic):
            with suppress(NotFound):
                subscriptions |= await self._lookup.subscriptions(arn)
        for endpoint, subscription in subscriptions.items():
            if endpoint.startswith(self._aws.arn("sqs", prefix)):
                name = endpoint.rpartition(":")[2]
                queues.update(group.all() if (group := names.group_of(name)) else [name])
                await self._end(subscription)
        return queues

    async def _delete_queues(self, topic: str, queues: set[str]) -> None:
        for name in sorted(queues):
            with suppress(NotFound):
                await (await self._lookup.queue(name)).call("delete_queue")
                was_fed = names.group_of(name) or names.is_temporary(name)
                if was_fed and not self._bindings.topic_queue(topic):
                    await probe.remove_topic(self._aws, name)  # A killed process leaves it.
            self._lookup.forget(name)
