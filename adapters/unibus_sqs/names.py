"""Resource names and the topic's label. Both are stored data.

In format 1, an ordered topic's FIFO message groups are its partitions. In format 2, `by_key`, they
are its keys. Mixing the two would break order, so each has an SNS topic of its own name, and only
one of them exists.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from unibus.driver import TopicSpec, digest

FIFO = ".fifo"
NOTES = "-note.fifo"

# Before the retention, where a release that knows only format 1 fails to read it, and stops.
_FORMAT_2 = "2__"
_LABEL = re.compile(
    r"unibus 1 (?P<kind>ordered|plain|transient) partitions (?P<partitions>[0-9]+) "
    rf"retention (?P<by_key>{_FORMAT_2})?(?P<retention>[0-9_]+(?:e-[0-9]+)?)"
)
_GROUP_QUEUE = re.compile(r"(.*-[0-9a-f]{10})(\.fifo)?")
_TRIAL_QUEUE = re.compile(r"(.+)-[0-9a-f]{12}-(.+)-[0-9a-f]{10}-trial")


@dataclass(frozen=True)
class GroupNames:
    """The queues of one group. At 70 characters, `stem` leaves room for a suffix of ten."""

    stem: str

    def queue(self, ordered: bool) -> str:
        return self.stem + FIFO * ordered

    def side_queue(self, kind: str) -> str:
        return f"{self.stem}-{kind}"

    @property
    def notes(self) -> str:
        return self.stem + NOTES

    def undelivered(self, ordered: bool) -> str:
        """Where SNS puts what it cannot deliver. For a FIFO queue it insists on another."""
        return f"{self.stem}-sns{FIFO}" if ordered else self.side_queue("dead")

    def temporary(self, ordered: bool) -> str:
        return f"{self.stem}-temp{FIFO * ordered}"

    def all(self) -> list[str]:
        queues = [self.queue(False), self.queue(True), self.undelivered(True), self.notes]
        return [*queues, self.side_queue("trial"), self.side_queue("dead")]


@lru_cache(maxsize=4096)
def topic_stem(namespace: str, topic: str) -> str:
    """The start of the name of everything that belongs to a topic."""
    return f"{namespace}-{topic}"[:30].replace(".", "_") + "-" + digest(namespace, topic, length=12)


def topic_name(namespace: str, topic: str, ordered: bool, by_key: bool = False) -> str:
    return topic_stem(namespace, topic) + "-keys" * (ordered and by_key) + FIFO * ordered


def early_queue(namespace: str, topic: str, ordered: bool) -> str:
    return f"{topic_stem(namespace, topic)}-early{FIFO * ordered}"


def claim_name(namespace: str, topic: str) -> str:
    return topic_stem(namespace, topic) + "-claim"


@lru_cache(maxsize=4096)
def group_names(namespace: str, topic: str, group: str) -> GroupNames:
    readable, unique = group[:15].replace(".", "_"), digest(namespace, topic, group, length=10)
    return GroupNames(f"{topic_stem(namespace, topic)}-{readable}-{unique}")


def group_of(queue: str) -> GroupNames | None:
    """The durable group whose workers read this queue, if it is such a queue."""
    match = _GROUP_QUEUE.fullmatch(queue)
    return GroupNames(match[1]) if match else None


def namespace_prefix(namespace: str) -> str:
    return f"{namespace}-"[:30].replace(".", "_")


def state_queue(namespace: str) -> str:
    return f"{namespace_prefix(namespace)}state-{digest(namespace, length=12)}{FIFO}"


def owner_of(namespace: str, queue: str) -> tuple[str, str] | None:
    """The topic and the group, if this is their trial queue and its name has theirs in full."""
    if match := _TRIAL_QUEUE.fullmatch(queue.removeprefix(namespace_prefix(namespace))):
        for topic in (match[1], match[1].replace("_", ".")):
            for group in (match[2], match[2].replace("_", ".")):
                if group_names(namespace, topic, group).side_queue("trial") == queue:
                    return topic, group
    return None


def probe_name(queue: str) -> str:
    """The SNS topic that feeds a new queue alone, until a message has got through."""
    return queue.removesuffix(FIFO) + "-probe" + FIFO * queue.endswith(FIFO)


def is_temporary(queue: str) -> bool:
    return queue.removesuffix(FIFO).endswith("-temp")


def label(topic: TopicSpec, by_key: bool = False) -> str:
    """A topic's settings, in the few characters that an SNS display name may have."""
    kind = "ordered" if topic.ordered else "plain" if topic.durable else "transient"
    retention = repr(float(topic.retention)).removesuffix(".0").replace(".", "_")
    mark = _FORMAT_2 * (topic.ordered and by_key)
    return f"unibus 1 {kind} partitions {topic.partitions} retention {mark}{retention}"


def from_label(name: str, text: str) -> TopicSpec | None:
    """The inverse of `label`, or None for any other display name."""
    if (match := _LABEL.fullmatch(text)) is None:
        return None
    kind, partitions = match["kind"], int(match["partitions"])
    retention = float(match["retention"].replace("_", "."))
    return TopicSpec(name, kind == "ordered", partitions, retention, durable=kind != "transient")


def is_by_key(label: str) -> bool:
    return bool((match := _LABEL.fullmatch(label)) and match["by_key"])
