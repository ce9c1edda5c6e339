"""Topics and groups as rows: made on the connection's thread, or planned for any client."""

from pathlib import Path
from sqlite3 import Connection
from typing import NamedTuple

from unibus.driver import GroupSpec, NotFound, Resource, TopicSpec
from unibus_sqlite.schema import SCHEMA, new_id

PRIORITIES = 10


class Topic(NamedTuple):
    """A topic's row as it was read. Only `id` and `spec` hold beyond that transaction."""

    id: int
    spec: TopicSpec
    history: int
    written: int
    horizon: int
    cut: float


class Group(NamedTuple):
    id: int
    name: str
    topic: Topic

    @property
    def lanes(self) -> range:
        """The queues within the group: its partitions, or its priorities."""
        spec = self.topic.spec
        return range(spec.partitions if spec.ordered else PRIORITIES)


def find_topic(db: Connection, namespace: str, name: str) -> Topic | None:
    row = db.execute(
        "SELECT id, ordered, partitions, retention, durable, history, written, horizon, cut"
        " FROM unibus_topics WHERE namespace = ? AND name = ?",
        (namespace, name),
    ).fetchone()
    if row is None:
        return None
    return Topic(row[0], TopicSpec(name, bool(row[1]), row[2], row[3], bool(row[4])), *row[5:])


def get_topic(db: Connection, namespace: str, name: str) -> Topic:
    if (topic := find_topic(db, namespace, name)) is None:
        raise NotFound(f'There is no topic "{name}" in the namespace "{namespace}".')
    return topic


def add_topic(db: Connection, namespace: str, spec: TopicSpec) -> Topic:
    shape = spec.ordered, spec.partitions, spec.retention, spec.durable
    db.execute(
        "INSERT INTO unibus_topics (id, namespace, name, ordered, partitions, retention, durable)"
        " VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (namespace, name) DO NOTHING",
        (new_id(), namespace, spec.name, *shape),
    )
    return get_topic(db, namespace, spec.name)


def update_topic(db: Connection, namespace: str, spec: TopicSpec) -> None:
    topic = get_topic(db, namespace, spec.name)
    db.execute(
        "UPDATE unibus_topics SET retention = ?, partitions = ? WHERE id = ?",
        (spec.retention, spec.partitions, topic.id),
    )
    db.execute(
        "UPDATE unibus_messages SET expires = expires + :more WHERE topic = :topic OR id IN"
        " (SELECT message FROM unibus_entries"
        "  WHERE grp IN (SELECT id FROM unibus_groups WHERE topic = :topic))",
        {"more": spec.retention - topic.spec.retention, "topic": topic.id},
    )


def find_group(db: Connection, namespace: str, topic: str, name: str) -> Group | None:
    if (parent := find_topic(db, namespace, topic)) is None:
        return None
    row = db.execute(
        "SELECT id FROM unibus_groups WHERE topic = ? AND name = ?", (parent.id, name)
    ).fetchone()
    return None if row is None else Group(row[0], name, parent)


def get_group(db: Connection, namespace: str, spec: GroupSpec) -> Group:
    if (group := find_group(db, namespace, spec.topic.name, spec.name)) is None:
        raise missing(spec.topic.name, spec.name)
    return group


def add_group(
    db: Connection, topic: Topic, name: str | None, cursor: int, expires: float | None
) -> int:
    db.execute(
        "INSERT INTO unibus_groups (id, topic, name, cursor, expires) VALUES (?, ?, ?, ?, ?)",
        (id := new_id(), topic.id, name, cursor, expires),
    )
    return id


def retire_group(db: Connection, group: int) -> None:
    """Make a group vanish at once. Its rows may be many, and are cleared in steps afterwards."""
    db.execute("UPDATE unibus_groups SET name = NULL, expires = 0 WHERE id = ?", (group,))


def retire_topic(db: Connection, topic: Topic) -> list[int]:
    """Delete a topic, and retire and return its groups."""
    # Clearing a group that is owed the whole log clears the history too.
    add_group(db, topic, None, 0, 0)
    rows = db.execute("SELECT id FROM unibus_groups WHERE topic = ?", (topic.id,)).fetchall()
    for (group,) in rows:
        retire_group(db, group)
    db.execute("DELETE FROM unibus_topics WHERE id = ?", (topic.id,))
    return [group for (group,) in rows]


def missing(topic: str, group: str) -> NotFound:
    return NotFound(f'There is no group "{group}" on the topic "{topic}".')


# The plan. Ids are as from `schema.new_id`.
_NEW_ID = f"random() & {2**47 - 1}"
_TOPIC = (
    "INSERT OR IGNORE INTO unibus_topics"
    " (id, namespace, name, ordered, partitions, retention, durable)"
    f" VALUES ({_NEW_ID}, :namespace, :topic, :ordered, :partitions, :retention, :durable)"
)
_HISTORY = (
    "UPDATE unibus_topics SET history = :history WHERE namespace = :namespace AND name = :topic"
)
# As `history.cursor_at`. Nothing is stored at NULL or later.
_GROUP = (
    "INSERT OR IGNORE INTO unibus_groups (id, topic, name, cursor)"
    f" SELECT {_NEW_ID}, t.id, :group, coalesce("
    "(SELECT min(id) - 1 FROM unibus_messages"
    " WHERE topic = t.id AND id > t.horizon AND stored >= :start),"
    " (SELECT max(id) FROM unibus_messages), 0)"
    " FROM unibus_topics AS t WHERE namespace = :namespace AND name = :topic"
)


def plan_topic(path: Path, namespace: str, topic: TopicSpec, history: int | None) -> list[Resource]:
    tables = {"statements": SCHEMA.script(), "parameters": {}}
    row = {
        "statements": [_TOPIC] if history is None else [_TOPIC, _HISTORY],
        "parameters": {
            "namespace": namespace,
            "topic": topic.name,
            "ordered": topic.ordered,
            "partitions": topic.partitions,
            "retention": topic.retention,
            "durable": topic.durable,
            **({} if history is None else {"history": history}),
        },
    }
    return [
        Resource("file", str(path), "the tables, which all topics share", tables),
        Resource("row", f"unibus_topics: {namespace}/{topic.name}", "the topic", row),
    ]


def plan_group(namespace: str, group: GroupSpec) -> list[Resource]:
    topic = group.topic.name
    values = {"namespace": namespace, "topic": topic, "group": group.name, "start": group.start}
    name = f"unibus_groups: {namespace}/{topic}/{group.name}"
    row = {"statements": [_GROUP], "parameters": values}
    return [Resource("row", name, "the group, its retries and its dead letters", row)]
