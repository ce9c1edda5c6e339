"""The tables, which docs/backends/sqlite.md describes, and the rows of topics and groups."""

from sqlite3 import Connection
from typing import NamedTuple

from unibus.driver import GroupSpec, NotFound, Resource, SqliteSchema, TopicSpec, encode_headers

# AUTOINCREMENT keeps an id from being used twice, which cursors, key order and browsing rely on.
# Bodies come last, so that reading the other columns never walks their overflow pages.
SCHEMA = SqliteSchema(
    "bus",
    1,
    (
        """CREATE TABLE unibus_topics (
            id INTEGER PRIMARY KEY,
            namespace TEXT NOT NULL,
            name TEXT NOT NULL,
            ordered INTEGER NOT NULL,
            partitions INTEGER NOT NULL,
            retention REAL NOT NULL,
            durable INTEGER NOT NULL,
            history INTEGER NOT NULL DEFAULT 1048576,
            written INTEGER NOT NULL DEFAULT 0,
            horizon INTEGER NOT NULL DEFAULT 0,
            cut REAL NOT NULL DEFAULT 0,
            urgent INTEGER
        )""",
        "CREATE UNIQUE INDEX unibus_topics_name ON unibus_topics (namespace, name)",
        """CREATE TABLE unibus_groups (
            id INTEGER PRIMARY KEY,
            topic INTEGER NOT NULL,
            name TEXT,
            cursor INTEGER NOT NULL,
            expires REAL
        )""",
        "CREATE UNIQUE INDEX unibus_groups_name ON unibus_groups (topic, name)",
        "CREATE INDEX unibus_groups_cursor ON unibus_groups (topic, cursor)",
        "CREATE INDEX unibus_groups_expires ON unibus_groups (expires) WHERE expires IS NOT NULL",
        """CREATE TABLE unibus_messages (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            topic INTEGER,
            position INTEGER,
            stored REAL NOT NULL,
            expires REAL NOT NULL,
            lane INTEGER NOT NULL,
            key TEXT,
            headers TEXT NOT NULL,
            body BLOB NOT NULL
        )""",
        "CREATE INDEX unibus_messages_topic ON unibus_messages (topic) WHERE topic IS NOT NULL",
        "CREATE INDEX unibus_messages_expires ON unibus_messages (expires)",
        """CREATE TABLE unibus_entries (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            grp INTEGER NOT NULL,
            message INTEGER NOT NULL,
            lane INTEGER NOT NULL,
            key TEXT,
            due REAL,
            token INTEGER,
            count INTEGER NOT NULL DEFAULT 0
        )""",
        "CREATE INDEX unibus_entries_due ON unibus_entries (grp, lane, due)",
        "CREATE INDEX unibus_entries_key ON unibus_entries (grp, key) WHERE key IS NOT NULL",
        "CREATE INDEX unibus_entries_message ON unibus_entries (message)",
        """CREATE TABLE unibus_shelved (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            grp INTEGER NOT NULL,
            kind TEXT NOT NULL,
            expires REAL NOT NULL,
            headers TEXT NOT NULL,
            body BLOB NOT NULL
        )""",
        "CREATE INDEX unibus_shelved_kind ON unibus_shelved (grp, kind)",
        "CREATE INDEX unibus_shelved_expires ON unibus_shelved (expires)",
    ),
)


# Lists go to SQLite as one JSON parameter. A statement for each id would give up the GIL, and
# wait for it, once for each.
encode = encode_headers


PRIORITIES = 10
# Random, so that an id remembered from a deleted group or a replaced file matches nothing.
_NEW_ID = f"random() & {2**47 - 1}"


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


def update_topic(db: Connection, namespace: str, spec: TopicSpec) -> None:
    topic = get_topic(db, namespace, spec.name)
    update = "UPDATE unibus_topics SET retention = ?, partitions = ? WHERE id = ?"
    db.execute(update, (spec.retention, spec.partitions, topic.id))
    db.execute(
        "UPDATE unibus_messages SET expires = expires + :more WHERE topic = :topic OR id IN"
        " (SELECT message FROM unibus_entries"
        "  WHERE grp IN (SELECT id FROM unibus_groups WHERE topic = :topic))",
        {"more": spec.retention - topic.spec.retention, "topic": topic.id},
    )


def find_group(db: Connection, namespace: str, topic: str, name: str) -> Group | None:
    if (parent := find_topic(db, namespace, topic)) is None:
        return None
    query = "SELECT id FROM unibus_groups WHERE topic = ? AND name = ?"
    row = db.execute(query, (parent.id, name)).fetchone()
    return None if row is None else Group(row[0], name, parent)


def get_group(db: Connection, namespace: str, spec: GroupSpec) -> Group:
    if (group := find_group(db, namespace, spec.topic.name, spec.name)) is None:
        raise missing(spec.topic.name, spec.name)
    return group


def add_group(db: Connection, topic: Topic, name: str | None, cursor: int) -> None:
    values = topic.id, name, cursor
    db.execute(f"INSERT INTO unibus_groups VALUES ({_NEW_ID}, ?, ?, ?, NULL)", values)


def retire_group(db: Connection, group: int) -> None:
    """Make a group vanish at once. Its rows may be many, and are cleared in steps afterwards."""
    db.execute("UPDATE unibus_groups SET name = NULL, expires = 0 WHERE id = ?", (group,))


def retire_topic(db: Connection, topic: Topic) -> list[int]:
    """Delete a topic, and retire and return its groups."""
    # Clearing a group that is owed the whole log clears the history too.
    add_group(db, topic, None, 0)
    rows = db.execute("SELECT id FROM unibus_groups WHERE topic = ?", (topic.id,)).fetchall()
    db.execute("UPDATE unibus_groups SET name = NULL, expires = 0 WHERE topic = ?", (topic.id,))
    db.execute("DELETE FROM unibus_topics WHERE id = ?", (topic.id,))
    return [group for (group,) in rows]


def missing(topic: str, group: str) -> NotFound:
    return NotFound(f'There is no group "{group}" on the topic "{topic}".')


_TOPIC = (
    "INSERT OR IGNORE INTO unibus_topics"
    " (id, namespace, name, ordered, partitions, retention, durable)"
    f" VALUES ({_NEW_ID}, :namespace, :topic, :ordered, :partitions, :retention, :durable)"
)
_HISTORY = (
    "UPDATE unibus_topics SET history = :history WHERE namespace = :namespace AND name = :topic"
)
# As `retention.cursor_at`. Nothing is stored at NULL or later.
_GROUP = (
    "INSERT OR IGNORE INTO unibus_groups (id, topic, name, cursor)"
    f" SELECT {_NEW_ID}, t.id, :group, coalesce("
    "(SELECT min(id) - 1 FROM unibus_messages"
    " WHERE topic = t.id AND id > t.horizon AND stored >= :start),"
    " (SELECT max(id) FROM unibus_messages), 0)"
    " FROM unibus_topics AS t WHERE namespace = :namespace AND name = :topic"
)


def plan_topic(namespace: str, topic: TopicSpec, history: int | None) -> Resource:
    shape = ("ordered", "partitions", "retention", "durable")
    values = {"namespace": namespace, "topic": topic.name} | {n: getattr(topic, n) for n in shape}
    row = {"statements": [_TOPIC], "parameters": values}
    if history is not None:
        row = {"statements": [_TOPIC, _HISTORY], "parameters": values | {"history": history}}
    return Resource("row", f"unibus_topics: {namespace}/{topic.name}", "the topic", row)


def plan_group(namespace: str, group: GroupSpec) -> Resource:
    topic = group.topic.name
    values = {"namespace": namespace, "topic": topic, "group": group.name, "start": group.start}
    name = f"unibus_groups: {namespace}/{topic}/{group.name}"
    row = {"statements": [_GROUP], "parameters": values}
    return Resource("row", name, "the group, its retries and its dead letters", row)
