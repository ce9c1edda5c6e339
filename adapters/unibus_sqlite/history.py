"""Replay. Everything here runs on the connection's thread.

A topic's newest `history` bytes stay in its log even when no group needs them. Its `horizon` is
the id of the last message that has dropped out of those.
"""

from datetime import UTC, datetime
from sqlite3 import Connection

from unibus.driver import Unsupported
from unibus_sqlite import notes, queue
from unibus_sqlite.topology import Group, Topic

# How much further than its own batch a publish may move the horizon, after the cap was lowered.
_CATCH_UP = 500


def resize(db: Connection, topic: Topic, size: int | None) -> Topic:
    """Apply the option history_bytes. A process that does not set it leaves the topic alone."""
    if size is None or size == topic.history:
        return topic
    db.execute("UPDATE unibus_topics SET history = ? WHERE id = ?", (size, topic.id))
    return topic._replace(history=size)


def trim(db: Connection, topic: Topic, written: int, added: int) -> None:
    """Move the horizon after a publish of `added` messages."""
    if written <= topic.history:
        return
    values = {
        "topic": topic.id,
        "horizon": topic.horizon,
        "edge": written - topic.history,
        "most": added + _CATCH_UP,
    }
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
        db.execute(
            "UPDATE unibus_topics SET horizon = ?, cut = max(cut, ?) WHERE id = ?",
            (last, stored, topic.id),
        )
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


def rewind(db: Connection, group: Group, since: float, now: float) -> None:
    values = {"grp": group.id, "cursor": cursor_at(db, group.topic, since, now), "now": now}
    # These come again as the cursor passes them. Left here, they would overtake the replay.
    (ids,) = db.execute(
        "SELECT json_group_array(e.id) FROM unibus_entries AS e"
        " CROSS JOIN unibus_messages AS m ON m.id = e.message"
        " WHERE e.grp = :grp AND e.message > :cursor AND m.topic IS NOT NULL"
        " AND (e.token IS NULL OR e.due <= :now)"
        f" AND e.id NOT IN (SELECT head.id FROM {notes.NOTED})",
        values,
    ).fetchone()
    queue.remove_entries(db, ids, now)
    db.execute("UPDATE unibus_groups SET cursor = min(cursor, :cursor) WHERE id = :grp", values)
