"""Creating, describing and deleting topics and groups."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from aiokafka import errors as kafka

from unibus.driver import Config, GroupSpec, Resource, TopicSpec, Transport, Unsupported, topic_of
from unibus.driver.tasks import gather_all
from unibus.errors import AccessDenied, BrokerError, Busy, ConfigError, NotFound, TopicMismatch
from unibus_kafka import plan
from unibus_kafka.client import admin
from unibus_kafka.client.cluster import Cluster
from unibus_kafka.client.consumer import offsets_at, partitions_of
from unibus_kafka.errors import raise_for
from unibus_kafka.names import RETRY_PARTITIONS, GroupNames, Names
from unibus_kafka.plan import REPLICAS, Plan, Wanted, milliseconds, retry_retention, seconds
from unibus_kafka.progress import Progress
from unibus_kafka.settings import KafkaOptions

_REFUSED_SETTING = (kafka.PolicyViolationError.errno, kafka.InvalidConfigurationError.errno)


class Topology(Transport):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._options = config.options_as(KafkaOptions)
        self._cluster = Cluster(config.url, self._options)
        self._names = Names(config)
        self.wanted = Plan(config, self._names)
        self._size: int | None = None

    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        return self.wanted.resources(target)

    async def describe(self, topic: str) -> TopicSpec | None:
        name = self._names.topic(topic)
        if (partitions := (await self._cluster.existing(name)).get(name)) is None:
            return None
        try:
            settings = await admin.topic_settings(self._cluster, name, *plan.DESCRIBED)
        except NotFound:
            return None
        return plan.described(topic, partitions, settings)

    async def retention(self, name: str) -> float:
        """Seconds that a Kafka topic keeps records; for ever if the account may not ask."""
        with suppress(AccessDenied):
            found = await admin.topic_settings(self._cluster, name, "retention.ms")
            return seconds(found["retention.ms"])
        return math.inf

    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        name = self._names.topic(topic.name)
        if self.config.resource(topic.name):
            # Any Kafka topic keeps the order of a key, provided that its partitions are as said.
            partitions = (await self._cluster.require(name))[name]
            return replace(topic, partitions=partitions) if topic.ordered else topic
        while (found := await self.describe(topic.name)) is None:
            wanted = self.wanted.topic(topic)
            if topic.keeps_early and not self._options.restricted:
                wanted[name][1][plan.EARLY] = "1"
            if await self.create(topic.name, wanted):
                found = topic
                break
        await self._warn_of_replicas(topic, [name])
        # The broker keeps whole milliseconds.
        same = milliseconds(found.retention) == milliseconds(topic.retention)
        return replace(found, retention=topic.retention) if same else found

    async def update_topic(self, topic: TopicSpec) -> None:
        name = self._names.topic(topic.name)
        count = (await self._cluster.require(name))[name]
        if topic.partitions < count:
            raise Unsupported("Kafka cannot take partitions away.")
        family, _ = await admin.named(self._cluster, self._names.family(topic.name))
        # The topic comes last, since it is what the next declaration compares.
        for own in (each for each in family if each.endswith((".retry", ".redrive"))):
            kept = milliseconds(retry_retention(topic))
            await admin.change_settings(self._cluster, own, {"retention.ms": kept})
        if topic.partitions > count:
            await admin.add_partitions(self._cluster, name, topic.partitions)
        kept = milliseconds(topic.retention)
        await admin.change_settings(self._cluster, name, {"retention.ms": kept})

        async def lags() -> bool:
            found = await self.describe(topic.name) or topic
            return (milliseconds(found.retention), found.partitions) != (kept, topic.partitions)

        await _wait_while(lags, f'The Kafka topic "{name}" was changed again at once')

    async def _keeps_early(self, topic: str) -> bool:
        if self.config.resource(topic):
            return False
        with suppress(NotFound):
            found = await admin.topic_settings(self._cluster, self._names.topic(topic), plan.EARLY)
            marked = found.get(plan.EARLY) == "1"
            return marked and not await self._cluster.existing(self._names.begun(topic))
        return False

    async def count_early(self, topic: TopicSpec) -> int | None:
        if not await self._keeps_early(topic.name):
            return None
        partitions = partitions_of(await self._cluster.require(self._names.topic(topic.name)))
        async with self._cluster.reader(f'count "{topic.name}"', partitions) as consumer:
            starts = await consumer.beginning_offsets(partitions)
            ends = await offsets_at(consumer, partitions, None)
        return sum(end - starts[tp] for tp, end in ends.items())

    async def hand_over(self, topic: TopicSpec, groups: Sequence[GroupSpec]) -> None:
        await gather_all(self.declare_group(replace(g, start=g.start or 0)) for g in groups)
        name = self._names.topic(topic.name)
        try:
            await admin.change_settings(self._cluster, name, {plan.EARLY: None})
        except (AccessDenied, BrokerError, ConfigError):
            await self.create(topic.name, {self._names.begun(topic.name): (1, {})})
        lags = partial(self._keeps_early, topic.name)
        await _wait_while(lags, f'The Kafka topic "{name}" was created again at once')

    async def declare_group(self, group: GroupSpec) -> None:
        names = self._names.group(group)
        counts = await self._cluster.require(names.topic)
        existing = await self._cluster.existing(*names.own_topics)
        # The group's topics are made last, so any one of them shows that it has begun. If its
        # offsets have expired since, it must start from the beginning and not from the end.
        if not existing and not self.config.resource(group.topic.name, group.name):
            await self._begin(names, counts, group.start)
        wanted = self.wanted.group(group, counts[names.topic])
        # A rebalance, which growing causes, cancels handlers beside a bound group's other members.
        lean = not (group.in_full or names.ordered or names.consumers != names.stem)
        if lean and names.retry_topic not in existing and await self.can_grow(names):
            wanted[names.retry_topic] = (1, wanted[names.retry_topic][1])
        if missing := {name: spec for name, spec in wanted.items() if name not in existing}:
            await self.create(group.topic.name, missing)
        check_retry_topic(names, counts | existing)
        if not lean and is_lean(names, existing):
            await self.grow(names)
        if (dead := names.side_queue("dead")) in existing and group.lifts_dead_retention:
            with suppress(AccessDenied, BrokerError, ConfigError):  # `advise` names it.
                if await self.retention(dead) < math.inf:
                    await admin.change_settings(self._cluster, dead, {"retention.ms": "-1"})
        await self._warn_of_replicas(group, names.own_topics)

    async def can_grow(self, names: GroupNames) -> bool:
        """Whether this bus may add partitions to a retry topic, which need not exist yet."""
        if not self.config.provision:
            return False
        with suppress(AccessDenied, BrokerError, ConfigError):
            with suppress(NotFound):
                await admin.add_partitions(self._cluster, names.retry_topic, 2, dry=True)
            return True
        return False

    async def grow(self, names: GroupNames) -> None:
        """Give a lean retry topic its partitions for waits. Many processes may race."""

        async def lean() -> bool:
            return is_lean(names, await self._cluster.require(names.retry_topic))

        if self.config.provision and await lean():
            await admin.add_partitions(self._cluster, names.retry_topic, RETRY_PARTITIONS)
            await _wait_while(lean, f'The Kafka topic "{names.retry_topic}" was made anew at once')

    async def advise(self, target: TopicSpec | GroupSpec) -> list[str]:
        topics: Collection[str] = [self._names.topic(topic_of(target).name)]
        advice = []
        if isinstance(target, GroupSpec):
            if target.temporary:
                return []
            names = self._names.group(target)
            topics, needed = names.own_topics, retry_retention(target.topic)
            with suppress(NotFound):
                if await self.retention(names.retry_topic) < needed - 1:
                    advice.append(
                        f'Set retention.ms={milliseconds(needed)} on "{names.retry_topic}", so '
                        "that a waiting message is kept for the topic's retention after it is due."
                    )
                dead, needed = names.side_queue("dead"), target.dead_retention
                if await self.retention(dead) < needed - 1:
                    setting = f"retention.ms={milliseconds(needed)}"
                    advice.append(f'Dead letters expire early. Set {setting} on "{dead}".')
        return [*advice, *await self._too_few_replicas(topic_of(target).name, topics)]

    async def _warn_of_replicas(self, about: TopicSpec | GroupSpec, topics: Sequence[str]) -> None:
        if faults := await self._too_few_replicas(topic_of(about).name, topics):
            self.config.notices.warn(about, "replicas", " ".join(faults))
        else:
            self.config.notices.clear(about, "replicas")

    async def _too_few_replicas(self, topic: str, topics: Collection[str]) -> list[str]:
        found, asked = await self._cluster.replicas(*topics), self.wanted.replicas(topic)
        fewest = min(found.values(), default=math.inf)
        if asked is None and fewest < REPLICAS:
            self._size = self._size or await admin.cluster_size(self._cluster) or REPLICAS
        if fewest >= (wanted := asked or min(REPLICAS, self._size or REPLICAS)):
            return []
        short = ", ".join(f'"{name}"' for name, count in sorted(found.items()) if count < wanted)
        return [
            f"Kafka keeps {fewest} of {wanted} replicas of {short}, perhaps because a broker was "
            "down at the time of creation. Add replicas (kafka-reassign-partitions.sh) and raise "
            f"min.insync.replicas, or accept it with the option replicas={fewest}."
        ]

    async def rewind(self, group: GroupSpec, since: float) -> None:
        names = self._names.group(group)
        counts = await self._cluster.require(names.topic, names.retry_topic)
        partitions = partitions_of({names.topic: counts[names.topic]})
        doing = f'rewind group "{group.name}" on "{group.topic.name}"'
        async with self._cluster.reader(doing, partitions, names.consumers) as consumer:
            found = await admin.committed(self._cluster, names.consumers, partitions)
            targets = await offsets_at(consumer, partitions, since)
            rewound = {tp: found.get(tp, Progress(0)).rewound(at) for tp, at in targets.items()}
            try:
                await consumer.commit({tp: progress.dump() for tp, progress in rewound.items()})
            except kafka.CommitFailedError:
                raise BrokerError(
                    f"Cannot {doing} while it has workers. Stop them first; one that was killed "
                    "counts until its lease has run out."
                ) from None

    async def delete(self, topic: str, group: str | None) -> list[str]:
        """Delete a group, or a topic with its groups. Returns the Kafka topics that went."""
        if group is None:
            topics, groups = await admin.named(self._cluster, self._names.family(topic))
            if not self.config.resource(topic):
                topics.append(self._names.topic(topic))
        else:
            stem = self._names.group_stem(topic, group)
            topics = [f"{stem}.{kind}" for kind in ("retry", "redrive", "dead", "trial", "aside")]
            groups = {stem}
        bound = set(self.config.resources.values())
        topics = [name for name in topics if name not in bound]
        # Topics first: a worker that found them but no offsets would read from the beginning.
        await self.delete_topics(topics)
        for name in groups - bound:
            await admin.delete_group(self._cluster, name)
        return topics

    async def delete_topics(self, topics: list[str]) -> None:
        if topics and (present := list(await self._cluster.existing(*topics))):
            await admin.delete_topics(self._cluster, present)
            await self._settle(present, exist=False)

    async def _begin(self, names: GroupNames, counts: dict[str, int], start: float | None) -> None:
        """Commit the offsets to start from, unless another process has."""
        partitions = partitions_of(counts)
        doing = f'start the consumer group "{names.consumers}"'
        async with self._cluster.reader(doing, partitions, names.consumers) as consumer:
            # Read before looking for a rival's commit. Then these offsets are from before any
            # declaration returned, and committing them late can repeat messages but skip none.
            ends = await offsets_at(consumer, partitions, start)
            found = await admin.committed(self._cluster, names.consumers, partitions)
            if starts := {tp: Progress(end).dump() for tp, end in ends.items() if tp not in found}:
                try:
                    await consumer.commit(starts)
                except kafka.CommitFailedError:
                    found = await admin.committed(self._cluster, names.consumers, partitions)
                    if len(found) < len(partitions):
                        raise Busy(f"Cannot {doing}: it still has members.") from None

    async def create(self, topic: str, wanted: Wanted) -> bool:
        """Create topics, and return whether all of them were new."""
        pending, all_new = dict(wanted), True
        asked = self.wanted.replicas(topic)
        # Asking for three, rather than counting brokers, also counts one that is down just now.
        choices = [asked] if asked else list(range(REPLICAS, 0, -1))
        while pending:
            replicas = choices.pop(0)
            specs = {name: self.wanted.settings(*spec, replicas) for name, spec in pending.items()}
            for name, code, detail in await admin.create_topics(self._cluster, specs):
                if code == kafka.InvalidReplicationFactorError.errno and choices:
                    continue
                if code == kafka.TopicAlreadyExistsError.errno:
                    all_new = False
                else:
                    if code in _REFUSED_SETTING and not self._options.restricted:
                        hint = "where a service allows few settings, set restricted=true"
                        detail = f"{detail} ({hint})"
                    raise_for(code, f'create the Kafka topic "{name}"', detail)
                del pending[name]
        await self._settle(wanted, exist=True)
        return all_new

    async def _settle(self, topics: Collection[str], *, exist: bool) -> None:
        async def lags() -> bool:
            return len(await self._cluster.existing(*topics)) != (len(topics) if exist else 0)

        undone = "deleted" if exist else "created"
        await _wait_while(lags, f'The Kafka topic "{min(topics)}" was {undone} again at once')


async def _wait_while(lags: Callable[[], Awaitable[bool]], otherwise: str) -> None:
    """The controller answers before the brokers have heard."""
    for _ in range(250):
        if not await lags():
            return
        await asyncio.sleep(0.02)
    raise Busy(f"{otherwise}, or a broker lags.")


def is_lean(names: GroupNames, counts: dict[str, int]) -> bool:
    """Whether the group's retry topic has only the partition for what is due at once."""
    return not names.ordered and counts.get(names.retry_topic) == 1


def check_retry_topic(names: GroupNames, counts: dict[str, int]) -> None:
    """Raise if the group's own topic exists with partitions that do not fit."""
    needed = counts[names.topic] if names.ordered else RETRY_PARTITIONS
    if (found := counts.get(names.retry_topic, needed)) != needed and not is_lean(names, counts):
        raise TopicMismatch(
            f'The Kafka topic "{names.retry_topic}" has {found} partitions and needs {needed}. '
            "It was left as it is: delete it once it is drained, and declare the group again."
        )
