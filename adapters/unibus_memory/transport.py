"""The memory backend's transport."""

from collections.abc import Sequence
from dataclasses import replace

from unibus.driver import Config, NotFound, SideQueue, Stats, TopicSpec, due_time
from unibus.driver.model import EARLY_LOSS, Destination, Envelope, GroupSpec, KeyAside, Resource
from unibus.driver.transport import Browser, Receiver, Transport
from unibus_memory.broker import BROKERS, Broker, Early, MemoryState, Queue, Record, TopicState
from unibus_memory.receiver import MemoryBrowser, MemoryReceiver


class MemoryTransport(Transport):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._broker = BROKERS.setdefault((str(config.url), config.namespace), Broker())
        self.shared_state = MemoryState(self._broker)
        self._lock = self._broker.lock
        self._receivers: set[MemoryReceiver] = set()

    async def open(self) -> None:
        """There is nothing to connect to."""

    async def close(self) -> None:
        for receiver in list(self._receivers):
            await receiver.close()

    async def check(self) -> None:
        # The broker lives as long as the process. This is for workers too full to receive.
        for receiver in list(self._receivers):
            receiver.tidy()

    async def describe(self, topic: str) -> TopicSpec | None:
        state = self._broker.topics.get(topic)
        return state.spec if state else None

    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        with self._lock:
            state = TopicState(topic, Early() if topic.keeps_early else None)
            return self._broker.topics.setdefault(topic.name, state).spec

    async def update_topic(self, topic: TopicSpec) -> None:
        with self._lock:
            self._topic(topic.name).spec = topic

    async def count_early(self, topic: TopicSpec) -> int | None:
        state = self._broker.topics.get(topic.name)
        return len(early.records) if state and (early := state.early) else None

    async def hand_over(self, topic: TopicSpec, groups: Sequence[GroupSpec]) -> None:
        with self._lock:
            state = self._topic(topic.name)
            early, state.early = state.early or Early(), None
            for group in groups:
                if group.name not in state.groups:
                    queue = state.groups[group.name] = Queue(group)
                    queue.put(map(replace, early.records), self.config.clock.now())
                    if early.lost:
                        self.config.notices.lost(group, early.lost, EARLY_LOSS)

    async def declare_group(self, group: GroupSpec) -> None:
        with self._lock:
            self._topic(group.topic.name).groups.setdefault(group.name, Queue(group))

    async def delete_group(self, topic: str, group: str) -> None:
        with self._lock:
            if state := self._broker.topics.get(topic):
                state.drop(group)

    async def delete_topic(self, topic: str) -> None:
        with self._lock:
            if state := self._broker.topics.pop(topic, None):
                for group in list(state.groups):
                    state.drop(group)

    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        if isinstance(target, TopicSpec):
            return [Resource("topic", target.name, "in this process's memory")]
        return [Resource("group", f"{target.topic.name}/{target.name}", "in this process's memory")]

    async def send(self, destination: Destination, batch: Sequence[Envelope]) -> Sequence[None]:
        now = self.config.clock.now()
        with self._lock:
            if isinstance(destination, SideQueue):
                side_queue = self._queue(destination.group).side_queues[destination.kind]
                expires = now + destination.group.dead_retention
                side_queue.update({Record(envelope, now, expires): None for envelope in batch})
                return [None] * len(batch)
            if isinstance(destination, GroupSpec):
                queues, state = [self._queue(destination)], self._topic(destination.topic.name)
            else:
                state = self._topic(destination.name)
                queues = list(state.groups.values())
            topic = state.spec
            times = [(e, e.not_before or due_time(e.headers, now)) for e in batch]
            if state.early and isinstance(destination, TopicSpec):
                state.early.keep((Record(e, due, due + topic.retention) for e, due in times), now)
            for queue in queues:
                queue.tidy(now)
                if own := [(e, due) for e, due in times if e.to in (None, queue.spec.name)]:
                    queue.put([Record(e, due, due + topic.retention) for e, due in own], now)
                    queue.wake()
        return [None] * len(batch)

    async def receiver(self, group: GroupSpec, window: int) -> Receiver:
        if group.temporary:
            await self.declare_group(group)
        receiver = MemoryReceiver(self._queue(group), self._lock, self.config, window, self._forget)
        self._receivers.add(receiver)
        return receiver

    async def browse(self, side_queue: SideQueue) -> Browser:
        with self._lock:
            queue = self._queue(side_queue.group)
            queue.tidy(self.config.clock.now())
            return MemoryBrowser(queue.side_queues[side_queue.kind], self._lock)

    async def stats(self, group: GroupSpec) -> Stats:
        with self._lock:
            queue = self._queue(group)
            queue.tidy(now := self.config.clock.now())
            return queue.stats(now)

    async def keys_aside(self, group: GroupSpec) -> Sequence[KeyAside]:
        with self._lock:
            queue = self._queue(group)
            noted = queue.noted.items()
            return [KeyAside(str(key), r.note, 1 + len(queue.behind[key])) for key, r in noted]

    async def amend(self, group: GroupSpec, old: KeyAside, note: str, until: float) -> bool:
        with self._lock:
            queue = self._queue(group)
            record = queue.noted.get(old.key)
            if record is None or record.note != old.note or record in queue.in_flight:
                return False
            if record not in queue.aside:
                queue.ready.remove(record)
            queue.set_aside(record, note, until, self.config.clock.now())
            return True

    def _forget(self, receiver: MemoryReceiver) -> None:
        self._receivers.discard(receiver)
        group = receiver.queue.spec
        with self._lock:
            state = self._broker.topics.get(group.topic.name)
            if group.temporary and state and state.groups.get(group.name) is receiver.queue:
                state.drop(group.name)

    def _topic(self, name: str) -> TopicState:
        if (state := self._broker.topics.get(name)) is None:
            raise NotFound(f'There is no topic "{name}".')
        return state

    def _queue(self, group: GroupSpec) -> Queue:
        if (queue := self._topic(group.topic.name).groups.get(group.name)) is None:
            raise NotFound(f'There is no group "{group.name}" on "{group.topic.name}".')
        return queue
