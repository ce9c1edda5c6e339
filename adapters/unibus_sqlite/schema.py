"""The tables, and the JSON in them. They are stored data: docs/backends/sqlite.md has both."""

import json
import secrets

from unibus.driver import SqliteSchema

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


def new_id() -> int:
    """An id for a topic or a group, or a lease's token.

    Random, so that one remembered from a deleted group or a replaced file matches nothing.
    """
    return secrets.randbits(47)


# Lists go to SQLite as one JSON parameter. A statement for each id would give up the GIL, and
# wait for it, once for each.
encode = json.JSONEncoder(separators=(",", ":")).encode
