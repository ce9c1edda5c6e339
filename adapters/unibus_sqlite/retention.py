"""What is kept and for how long: history, early messages, and expiry.

Rows are deleted in steps so short that other writers hardly wait. A function that is given a
connection runs on that connection's thread.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from sqlite3 import Connection

from unibus.driver import EARLY_BYTES, Clock, GroupSpec, SqliteFile, Unsupported
from unibus_sqlite import queue, topology
from unibus_sqlite.topology import Topic, encode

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
        while await file.read(_ids, f"{table} WHERE expires <= ?", now := clock.now()):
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


def renew(db: Connection, groups: Iterable[int], until: float) -> None:
    """Keep temporary groups alive."""
    query = "UPDATE unibus_groups SET expires = ? WHERE id = ? AND name IS NOT NULL"
    db.executemany(query, [(until, group) for group in groups])


def _expire_group(db: Connection, now: float) -> None:
    for group in _ids(db, "unibus_groups WHERE expires <= ?", now)[:1]:
        topology.retire_group(db, group)
        _clear_step(db, group)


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
        f" CROSS JOIN {queue.note_row('g.id', 'm.key')} AND +s.expires > :now",
        {"ids": encode(expired), "now": now},
    ).fetchall()
    reprieves = [(until, message) for message, until in kept.items()]
    db.executemany("UPDATE unibus_messages SET expires = ? WHERE id = ?", reprieves)
    gone = [id for id in expired if id not in kept]
    _count_lost(db, gone)
    queue.remove_entries(db, encode([id for id, message, _ in rows if message not in kept]), now)
    _delete(db, "unibus_messages", gone)


def _expire_side_queues(db: Connection, now: float) -> None:
    _delete(db, "unibus_shelved", _ids(db, "unibus_shelved WHERE expires <= ?", now))


def _ids(db: Connection, source: str, *values: float) -> list[int]:
    query = f"SELECT json_group_array(id) FROM (SELECT id FROM {source} LIMIT {_STEP})"
    return list(json.loads(db.execute(query, values).fetchone()[0]))


def _delete(db: Connection, table: str, ids: list[int]) -> None:
    db.execute(f"DELETE FROM {table} WHERE id IN (SELECT value FROM json_each(?))", (encode(ids),))


# Any process may sweep, so the count of what a group has lost waits in the file until one of its
# workers reports it: in a row of `unibus_shelved` of a kind that nothing browses.

_LOST = "grp = ? AND kind = 'lost'"


def _count_lost(db: Connection, messages: list[int]) -> None:
    """Count these messages, which are about to go, against each group that is owed them."""
    counts = db.execute(
        "SELECT grp, count(*) FROM ("
        f" SELECT grp, message FROM unibus_entries WHERE message IN {queue.IDS}"
        " UNION SELECT g.id, m.id FROM unibus_messages AS m CROSS JOIN unibus_groups AS g"
        f"  ON g.topic = m.topic AND g.cursor < m.id WHERE m.id IN {queue.IDS}"
        ") GROUP BY grp",
        {"ids": encode(messages)},
    ).fetchall()
    for group, count in counts:
        _add_lost(db, group, count)


def _add_lost(db: Connection, group: int, count: int) -> None:
    update = f"UPDATE unibus_shelved SET body = body + ? WHERE {_LOST}"
    if not db.execute(update, (count, group)).rowcount:
        insert = "INSERT INTO unibus_shelved VALUES (NULL, ?, 'lost', 9e999, '{}', ?)"
        db.execute(insert, (group, count))


def unreported(db: Connection, groups: Iterable[int]) -> dict[int, int]:
    query = f"SELECT body FROM unibus_shelved WHERE {_LOST}"
    return {group: count for group in groups for (count,) in db.execute(query, (group,))}


def claim_lost(db: Connection, groups: Iterable[int]) -> dict[int, int]:
    """Take the counts of these groups, which no other process will see then."""
    counts = unreported(db, groups)
    db.executemany(f"DELETE FROM unibus_shelved WHERE {_LOST}", [(group,) for group in counts])
    return counts


# A topic's newest `history` bytes stay in its log, for replay. Its `horizon` is the id of the last
# message that has dropped out of those. Early messages are owed to a group with an empty name,
# whose place the topic's first groups take.

# How much further than its own batch a publish may move the horizon, after the cap was lowered.
_CATCH_UP = 500


def resize_history(db: Connection, topic: Topic, size: int | None) -> Topic:
    """Apply the option history_bytes. A process that does not set it leaves the topic alone."""
    if size is None or size == topic.history:
        return topic
    db.execute("UPDATE unibus_topics SET history = ? WHERE id = ?", (size, topic.id))
    return topic._replace(history=size)


def trim_history(db: Connection, topic: Topic, written: int, added: int) -> None:
    """Move the horizon after a publish of `added` messages."""
    if written <= topic.history:
        return
    edge = written - topic.history
    most = added + _CATCH_UP
    values = {"topic": topic.id, "horizon": topic.horizon, "edge": edge, "most": most}
    oldest = "FROM unibus_messages WHERE topic = :topic AND id > :horizon"
    kept = db.execute(
        f"SELECT id FROM (SELECT id, position {oldest} ORDER BY id LIMIT :most)"
        " WHERE position >= :edge LIMIT 1",
        values,
    ).fetchone()
    ids, last, stored = db.execute(
        "SELECT json_group_array(id), max(id), max(stored)"
        f" FROM (SELECT id, stored {oldest} AND id < :kept ORDER BY id LIMIT :most)",
        {**values, "kept": kept[0] if kept else 2**63 - 1},
    ).fetchone()
    if last is not None:
        move = "UPDATE unibus_topics SET horizon = ?, cut = max(cut, ?) WHERE id = ?"
        db.execute(move, (last, stored, topic.id))
        queue.collect(db, topic.id, ids)


def cursor_at(db: Connection, topic: Topic, since: float | None, now: float) -> int:
    """The cursor of a group that is owed what was stored from `since`, or else from now on."""
    if since is not None:
        # What retention would have removed by now is not the cap's doing.
        if 0 < since <= topic.cut and topic.cut + topic.spec.retention > now:
            cut = datetime.fromtimestamp(topic.cut, UTC).isoformat(timespec="milliseconds")
            raise Unsupported(
                f'sqlite has kept only the messages of "{topic.spec.name}" that were stored after '
                f"{cut}, because the option history_bytes is {topic.history}. Ask for a later time "
                'or for "earliest", and raise history_bytes to keep more from now on.'
            )
        first = db.execute(
            "SELECT id FROM unibus_messages WHERE topic = ? AND id > ? AND stored >= ?"
            " ORDER BY id LIMIT 1",
            (topic.id, topic.horizon, since),
        ).fetchone()
        if first is not None:
            return int(first[0]) - 1
    return int(db.execute("SELECT coalesce(max(id), 0) FROM unibus_messages").fetchone()[0])


def rewind(db: Connection, namespace: str, spec: GroupSpec, since: float, now: float) -> int:
    group = topology.get_group(db, namespace, spec)
    values = {"grp": group.id, "cursor": cursor_at(db, group.topic, since, now), "now": now}
    # These come again as the cursor passes them. Left here, they would overtake the replay.
    (ids,) = db.execute(
        "SELECT json_group_array(e.id) FROM unibus_entries AS e"
        " CROSS JOIN unibus_messages AS m ON m.id = e.message"
        " WHERE e.grp = :grp AND e.message > :cursor AND m.topic IS NOT NULL"
        " AND (e.token IS NULL OR e.due <= :now)"
        f" AND e.id NOT IN (SELECT head.id FROM {queue.NOTED})",
        values,
    ).fetchone()
    queue.remove_entries(db, ids, now)
    db.execute("UPDATE unibus_groups SET cursor = min(cursor, :cursor) WHERE id = :grp", values)
    return group.id


def _holder(db: Connection, topic: Topic) -> tuple[int, int] | None:
    query = "SELECT id, cursor FROM unibus_groups WHERE topic = ? AND name = ''"
    row: tuple[int, int] | None = db.execute(query, (topic.id,)).fetchone()
    return row


def count_early(db: Connection, namespace: str, name: str) -> int | None:
    topic = topology.find_topic(db, namespace, name)
    if topic is None or (holder := _holder(db, topic)) is None:
        return None
    query = "SELECT count(*) FROM unibus_messages WHERE topic = ? AND id > ?"
    return int(db.execute(query, (topic.id, holder[1])).fetchone()[0])


def trim_early(db: Connection, topic: Topic, written: int) -> None:
    if written <= EARLY_BYTES or (holder := _holder(db, topic)) is None:
        return
    query = "SELECT id, position FROM unibus_messages WHERE topic = ? AND id > ? ORDER BY id"
    rows, gone = db.execute(query, (topic.id, holder[1])), []
    while (row := rows.fetchone()) and row[1] < written - EARLY_BYTES:
        gone.append(row[0])
    rows.close()
    if gone:
        db.execute("UPDATE unibus_groups SET cursor = ? WHERE id = ?", (gone[-1], holder[0]))
        _add_lost(db, holder[0], len(gone))
        queue.collect(db, topic.id, encode(gone))


def hand_over(db: Connection, namespace: str, groups: Sequence[GroupSpec], now: float) -> int:
    """Add the groups that are missing, and return how many early messages have been lost."""
    topic = topology.get_topic(db, namespace, groups[0].topic.name)
    if (holder := _holder(db, topic)) is None:
        return 0
    kept = topic._replace(horizon=holder[1], cut=0)
    for group in groups:
        if topology.find_group(db, namespace, topic.spec.name, group.name) is None:
            cursor = cursor_at(db, kept, group.start or 0, now)
            topology.add_group(db, topic, group.name, cursor)
    db.execute("DELETE FROM unibus_groups WHERE id = ?", (holder[0],))
    return sum(claim_lost(db, [holder[0]]).values())
