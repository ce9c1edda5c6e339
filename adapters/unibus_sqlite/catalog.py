"""Topics and groups as rows. Everything here runs on the connection's thread."""

from __future__ import annotations

from sqlite3 import Connection
from typing import NamedTuple

from unibus.driver import GroupSpec, NotFound, TopicSpec
from unibus_sqlite.schema import new_id


class Topic(NamedTuple):
    id: int
    spec: TopicSpec
    keep: bool


class Group(NamedTuple):
    id: int
    name: str
    topic: Topic

    @property
    def lanes(self) -> range:
        """The queues within the group: its partitions, or just one."""
        spec = self.topic.spec
        return range(spec.partitions if spec.ordered else 1)


def find_topic(db: Connection, namespace: str, name: str) -> Topic | None:
    row = db.execute(
        "SELECT id, ordered, partitions, retention, keep FROM unibus_topics"
        " WHERE namespace = ? AND name = ?",
        (namespace, name),
    ).fetchone()
    if row is None:
        return None
    return Topic(row[0], TopicSpec(name, bool(row[1]), row[2], row[3]), bool(row[4]))


def get_topic(db: Connection, namespace: str, name: str) -> Topic:
    if (topic := find_topic(db, namespace, name)) is None:
        raise NotFound(f'There is no topic "{name}" in the namespace "{namespace}".')
    return topic


def add_topic(db: Connection, namespace: str, spec: TopicSpec) -> Topic:
    db.execute(
        "INSERT INTO unibus_topics (id, namespace, name, ordered, partitions, retention)"
        " VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (namespace, name) DO NOTHING",
        (new_id(), namespace, spec.name, spec.ordered, spec.partitions, spec.retention),
    )
    return get_topic(db, namespace, spec.name)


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


def add_group(db: Connection, namespace: str, spec: GroupSpec, expires: float | None) -> Group:
    """Create a group at the end of its topic, unless it exists."""
    db.execute(
        "INSERT INTO unibus_groups (id, topic, name, cursor, expires)"
        " VALUES (?, ?, ?, (SELECT coalesce(max(id), 0) FROM unibus_messages), ?)"
        " ON CONFLICT (topic, name) DO UPDATE SET expires = excluded.expires",
        (new_id(), get_topic(db, namespace, spec.topic.name).id, spec.name, expires),
    )
    return get_group(db, namespace, spec)


def retire_group(db: Connection, group: int) -> None:
    """Make a group vanish at once. Its rows may be many, and are cleared in steps afterwards."""
    db.execute("UPDATE unibus_groups SET name = NULL, expires = 0 WHERE id = ?", (group,))


def retire_topic(db: Connection, topic: int) -> list[int]:
    """Delete a topic, and retire and return its groups."""
    groups = [id for (id,) in db.execute("SELECT id FROM unibus_groups WHERE topic = ?", (topic,))]
    for group in groups:
        retire_group(db, group)
    db.execute("DELETE FROM unibus_topics WHERE id = ?", (topic,))
    return groups


def missing(topic: str, group: str) -> NotFound:
    return NotFound(f'There is no group "{group}" on the topic "{topic}".')
