"""Counting what retention takes from a group, until one of its workers reports it.

Any process may sweep, so the count waits in the file: in a row of `unibus_shelved` of a kind that
nothing browses. Everything here runs on the connection's thread.
"""

from collections.abc import Iterable
from sqlite3 import Connection

from unibus_sqlite.schema import encode

_NEVER = 2**62
_ROW = "grp = ? AND kind = 'lost'"


def record(db: Connection, messages: list[int]) -> None:
    """Count these messages, which are about to go, against each group that is owed them."""
    counts = db.execute(
        "SELECT grp, count(*) FROM ("
        " SELECT grp, message FROM unibus_entries"
        "  WHERE message IN (SELECT value FROM json_each(:ids))"
        " UNION SELECT g.id, m.id FROM unibus_messages AS m CROSS JOIN unibus_groups AS g"
        "  ON g.topic = m.topic AND g.cursor < m.id"
        "  WHERE m.id IN (SELECT value FROM json_each(:ids))"
        ") GROUP BY grp",
        {"ids": encode(messages)},
    ).fetchall()
    for group, count in counts:
        add(db, group, count)


def add(db: Connection, group: int, count: int) -> None:
    update = f"UPDATE unibus_shelved SET body = body + ? WHERE {_ROW}"
    if not db.execute(update, (count, group)).rowcount:
        db.execute(
            "INSERT INTO unibus_shelved (grp, kind, expires, headers, body)"
            " VALUES (?, 'lost', ?, '{}', ?)",
            (group, _NEVER, count),
        )


def unreported(db: Connection, groups: Iterable[int]) -> dict[int, int]:
    query = f"SELECT body FROM unibus_shelved WHERE {_ROW}"
    return {group: count for group in groups for (count,) in db.execute(query, (group,))}


def claim(db: Connection, groups: Iterable[int]) -> dict[int, int]:
    """Take the counts of these groups, which no other process will see then."""
    counts = unreported(db, groups)
    db.executemany(f"DELETE FROM unibus_shelved WHERE {_ROW}", [(group,) for group in counts])
    return counts
