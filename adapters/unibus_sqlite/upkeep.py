"""Deleting what has expired, in steps so short that other writers hardly wait."""

import json
from collections.abc import Callable, Iterable
from sqlite3 import Connection

from unibus.driver import Clock, SqliteFile
from unibus_sqlite import losses, notes, queue, topology
from unibus_sqlite.schema import encode

_STEP = 500
# So that a short retention does not have every sweep write all that is set aside.
_MIN_REPRIEVE = 60


async def sweep(file: SqliteFile, clock: Clock) -> None:
    """Enforce retention in every namespace of the file. With nothing to do, it only reads."""
    steps: dict[str, Callable[[Connection, float], None]] = {
        "unibus_groups": _expire_group,
        "unibus_messages": _expire_messages,
        "unibus_shelved": _expire_side_queues,
    }
    for table, step in steps.items():
        while await file.read(_any_expired, table, now := clock.now()):
            await file.write(step, now, sync=False)
    await file.shrink()


async def clear(file: SqliteFile, groups: Iterable[int]) -> None:
    """Delete the rows of retired groups. If this is cut short, any process's sweep finishes it."""
    for group in groups:
        while await file.write(_clear_step, group, sync=False):
            pass


async def keep_dead_letters(file: SqliteFile, group: int) -> None:
    """Lift their expiry. SQLite reads 9e999 as infinity."""
    expiring = "unibus_shelved WHERE grp = ? AND kind = 'dead' AND expires < 9e999"
    lift = "UPDATE unibus_shelved SET expires = 9e999 WHERE id IN (SELECT value FROM json_each(?))"
    while ids := await file.read(_ids, expiring, group):
        await file.write(lambda db, ids: db.execute(lift, (ids,)).close(), encode(ids))


def renew(db: Connection, groups: list[int], until: float) -> None:
    """Keep temporary groups alive."""
    db.executemany(
        "UPDATE unibus_groups SET expires = ? WHERE id = ? AND name IS NOT NULL",
        [(until, group) for group in groups],
    )


def _any_expired(db: Connection, table: str, now: float) -> bool:
    return bool(db.execute(f"SELECT 1 FROM {table} WHERE expires <= ? LIMIT 1", (now,)).fetchone())


def _expire_group(db: Connection, now: float) -> None:
    row = db.execute("SELECT id FROM unibus_groups WHERE expires <= ? LIMIT 1", (now,)).fetchone()
    if row is not None:
        topology.retire_group(db, row[0])
        _clear_step(db, row[0])


def _clear_step(db: Connection, group: int) -> bool:
    """Consume a part of what a retired group was owed, and say whether there is more."""
    row = db.execute("SELECT topic, cursor FROM unibus_groups WHERE id = ?", (group,)).fetchone()
    if row is None:
        return False
    topic, cursor = row
    if ids := _ids(db, "unibus_entries WHERE grp = ?", group):
        queue.finish(db, topic, encode(ids), 0)
        return True
    if ids := _ids(db, "unibus_shelved WHERE grp = ?", group):
        _delete(db, "unibus_shelved", ids)
        return True
    if ids := _ids(db, "unibus_messages WHERE topic = ? AND id > ? ORDER BY id", topic, cursor):
        db.execute("UPDATE unibus_groups SET cursor = ? WHERE id = ?", (max(ids), group))
        queue.collect(db, topic, encode(ids))
    if len(ids) < _STEP:
        db.execute("DELETE FROM unibus_groups WHERE id = ?", (group,))
    return len(ids) == _STEP


def _expire_messages(db: Connection, now: float) -> None:
    expired = _ids(db, "unibus_messages WHERE expires <= ?", now)
    rows = db.execute(
        "SELECT id, message, CASE WHEN token IS NOT NULL AND due > ? THEN due END"
        " FROM unibus_entries WHERE message IN (SELECT value FROM json_each(?))",
        (now, encode(expired)),
    ).fetchall()
    # A message that is being handled stays, or the next of its key would run beside it.
    kept = {message: until for _, message, until in rows if until is not None}
    # So does one that is owed to a group which has set its key aside.
    kept |= db.execute(
        f"SELECT m.id, :now + max(t.retention, {_MIN_REPRIEVE}) FROM json_each(:ids) AS ids"
        " CROSS JOIN unibus_messages AS m ON m.id = ids.value AND m.key IS NOT NULL"
        " CROSS JOIN unibus_groups AS g ON g.topic = m.topic AND g.cursor < m.id"
        "  OR g.id IN (SELECT grp FROM unibus_entries WHERE message = m.id)"
        " CROSS JOIN unibus_topics AS t ON t.id = g.topic"
        f" CROSS JOIN {notes.row_of('g.id', 'm.key')} AND +s.expires > :now",
        {"ids": encode(expired), "now": now},
    ).fetchall()
    db.executemany(
        "UPDATE unibus_messages SET expires = ? WHERE id = ?",
        [(until, message) for message, until in kept.items()],
    )
    gone = [id for id in expired if id not in kept]
    losses.record(db, gone)
    queue.remove_entries(db, encode([id for id, message, _ in rows if message not in kept]), now)
    _delete(db, "unibus_messages", gone)


def _expire_side_queues(db: Connection, now: float) -> None:
    _delete(db, "unibus_shelved", _ids(db, "unibus_shelved WHERE expires <= ?", now))


def _ids(db: Connection, source: str, *values: float) -> list[int]:
    query = f"SELECT json_group_array(id) FROM (SELECT id FROM {source} LIMIT {_STEP})"
    return list(json.loads(db.execute(query, values).fetchone()[0]))


def _delete(db: Connection, table: str, ids: list[int]) -> None:
    db.execute(f"DELETE FROM {table} WHERE id IN (SELECT value FROM json_each(?))", (encode(ids),))
