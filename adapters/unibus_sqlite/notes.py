"""Keys that are set aside. Everything here runs on the connection's thread.

The key's first entry is due at the note's time. The note is a row of `unibus_shelved` whose
`headers` is that entry's id. Retention spares a key that has such a row, and the row outlasts its
entry by one retention, so that the key's old messages get their turn.
"""

from sqlite3 import Connection

from unibus.driver import KeyAside
from unibus_sqlite.topology import Group

NOTED = (
    "unibus_shelved AS s CROSS JOIN unibus_entries AS head ON head.id = CAST(s.headers AS INTEGER)"
    " AND s.grp = :grp AND s.kind GLOB 'key/*'"
)
"""The notes of a group, each with its entry."""


def row_of(group: str, key: str) -> str:
    """The row of a key, given as SQL, if it has one."""
    return f"unibus_shelved AS s WHERE s.grp = {group} AND s.kind = 'key/' || {key}"


def write(db: Connection, entry: int, note: str, due: float) -> None:
    query = "SELECT grp, 'key/' || key FROM unibus_entries WHERE id = ?"
    row = db.execute(query, (entry,)).fetchone()
    db.execute("DELETE FROM unibus_shelved WHERE grp = ? AND kind = ?", row)
    db.execute("INSERT INTO unibus_shelved VALUES (NULL, ?, ?, 9e999, ?, ?)", (*row, entry, note))
    db.execute(
        "UPDATE unibus_entries SET due = ?, token = NULL, count = 0 WHERE id = ?", (due, entry)
    )


def end(db: Connection, topic: int, ids: str, now: float) -> None:
    """End the notes of these entries."""
    db.execute(
        "UPDATE unibus_shelved SET body = '',"
        " expires = ? + coalesce((SELECT retention FROM unibus_topics WHERE id = ?), 0)"
        " WHERE id IN (SELECT s.id FROM json_each(?) AS ids CROSS JOIN unibus_entries AS e"
        f"  ON e.id = ids.value CROSS JOIN {row_of('e.grp', 'e.key')} AND +s.expires = 9e999)",
        (now, topic, ids),
    )


def listed(db: Connection, group: Group) -> list[KeyAside]:
    rows = db.execute(
        "SELECT head.key, s.body, coalesce(unread.n, 0)"
        " + (SELECT count(*) FROM unibus_entries WHERE grp = :grp AND key = head.key)"
        f" FROM {NOTED} LEFT JOIN (SELECT key, count(*) AS n FROM unibus_messages"
        "  WHERE topic = :topic AND id > (SELECT cursor FROM unibus_groups WHERE id = :grp)"
        "  GROUP BY key) AS unread ON unread.key = head.key",
        {"grp": group.id, "topic": group.topic.id},
    )
    return [KeyAside(*row) for row in rows]


def amend(db: Connection, group: Group, old: KeyAside, note: str, until: float, now: float) -> bool:
    row = db.execute(
        f"SELECT head.id FROM unibus_entries AS head, {row_of(':grp', ':key')}"
        " AND head.id = CAST(s.headers AS INTEGER) AND s.body = :note"
        " AND (head.token IS NULL OR head.due <= :now)",
        {"grp": group.id, "key": old.key, "note": old.note, "now": now},
    ).fetchone()
    if row is not None:
        write(db, row[0], note, max(until, now))
    return row is not None
