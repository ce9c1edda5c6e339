"""Storing, leasing and settling messages. Everything here runs on the connection's thread.

A topic is a log, and a group has a cursor in it. As the cursor passes a message, the group gets
an entry for it, which lives until the acknowledgement. An entry can be leased from its `due`
time: that is the end of a backoff or of a lease, and NULL behind an older entry of the same key.
"""

import json
import math
import secrets
from collections.abc import Mapping, Sequence
from sqlite3 import Connection

from unibus.driver import Delivery, Envelope, KeyAside, Stats, decode_headers, due_time
from unibus_sqlite.topology import PRIORITIES, Group, Topic, encode, missing

# On an ordered topic, any number of the next messages may wait behind a key that is out.
_LOOKAHEAD = 256
_CATCH_UP = 2000
# About what a row and its index entries take, so that empty messages fill a history too.
_ROW_BYTES = 100

_STORE = (
    "INSERT INTO unibus_messages (topic, position, stored, expires, lane, key, headers, body)"
    " VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
)
IDS = "(SELECT value FROM json_each(:ids))"
_UNREAD = (
    "FROM unibus_messages AS m WHERE topic = :topic"
    " AND id > (SELECT cursor FROM unibus_groups WHERE id = :grp AND name IS NOT NULL)"
)
_LANE_DUE = "(SELECT min(due) FROM unibus_entries WHERE grp = :grp AND lane = lanes.value)"
# What is handed back goes to the front.
_CHANGES = {
    "extend": "due = :due",
    "abandon": "due = 0, token = NULL",
    "release": "due = 0, token = NULL, count = count - 1",
}


def publish(db: Connection, topic: Topic, batch: Sequence[Envelope], now: float) -> int:
    """Append to a topic's log, and return how many bytes have ever been written to it."""
    rows, written = [], topic.written
    for envelope in batch:
        lane, key, headers, body = _columns(topic, envelope)
        expires = due_time(envelope.headers, now) + topic.spec.retention
        rows.append((topic.id, written, now, expires, lane, key, headers, body))
        written += len(headers) + len(body) + _ROW_BYTES
    db.executemany(_STORE, rows)
    db.execute(
        "UPDATE unibus_topics SET written = ?,"
        " urgent = CASE WHEN ? THEN last_insert_rowid() ELSE urgent END WHERE id = ?",
        (written, any(envelope.priority for envelope in batch), topic.id),
    )
    return written


def enqueue(db: Connection, group: Group, batch: Sequence[Envelope], now: float) -> None:
    """Store messages for one group alone."""
    for envelope in batch:
        due = max(now, envelope.not_before or now)
        lane, key, *content = _columns(group.topic, envelope)
        expires = due + group.topic.spec.retention
        message = db.execute(_STORE, (None, None, now, expires, lane, key, *content)).lastrowid
        insert = "INSERT INTO unibus_entries (grp, message, lane, key, due) VALUES (?, ?, ?, ?, ?)"
        db.execute(insert, (group.id, message, lane, key, due if key is None else None))
        if key is not None:
            _promote(db, [(group.id, key)], now)
    if any(envelope.priority for envelope in batch):
        mark = "UPDATE unibus_topics SET urgent = 0 WHERE id = ? AND urgent IS NULL"
        db.execute(mark, (group.topic.id,))


def shelve(db: Connection, group: int, kind: str, batch: Sequence[Envelope], end: float) -> None:
    insert = "INSERT INTO unibus_shelved (grp, kind, expires, headers, body) VALUES (?, ?, ?, ?, ?)"
    db.executemany(insert, [(group, kind, end, encode(e.headers), e.body) for e in batch])


def _columns(topic: Topic, envelope: Envelope) -> tuple[int, str | None, str, bytes]:
    headers = encode(envelope.headers)
    if not topic.spec.ordered:
        return min(max(envelope.priority, 0), PRIORITIES - 1), None, headers, envelope.body
    # A key can hold bytes that are not UTF-8, which SQLite's text cannot.
    key = envelope.key and envelope.key.encode(errors="backslashreplace").decode()
    # The sender may remember a topic that has since been declared anew, with fewer partitions.
    return (envelope.partition or 0) % topic.spec.partitions, key, headers, envelope.body


def next_due(db: Connection, group: Group, lanes: str) -> float:
    """When there will be work in these lanes (a JSON array), as things stand. Only reads."""
    row = db.execute(
        "SELECT CASE WHEN EXISTS"
        " (SELECT 1 FROM unibus_messages WHERE topic = g.topic AND id > g.cursor) THEN 0"
        f" ELSE (SELECT min({_LANE_DUE}) FROM json_each(:lanes) AS lanes) END"
        " FROM unibus_groups AS g WHERE id = :grp AND name IS NOT NULL",
        {"grp": group.id, "lanes": lanes},
    ).fetchone()
    if row is None:
        raise missing(group.topic.spec.name, group.name)
    return math.inf if row[0] is None else float(row[0])


def catch_up(db: Connection, group: Group, message: int, now: float) -> bool:
    """Move the cursor a step towards a message, and say whether it is there.

    Priorities are compared among entries, so the backlog before an urgent message has to become
    entries first. That is no extra work: each message would have become one anyway.
    """
    behind = "SELECT 1 FROM unibus_groups WHERE id = ? AND cursor < ?", (group.id, message)
    moved = db.execute(*behind).fetchone() and _advance(db, group, _CATCH_UP, now)
    return not (moved and db.execute(*behind).fetchone())


def newest_urgent(db: Connection, group: Group) -> int | None:
    """An id that no message with a priority is beyond, or None if the topic never had one."""
    row = db.execute("SELECT urgent FROM unibus_topics WHERE id = ?", (group.topic.id,)).fetchone()
    return None if row is None else row[0]


def lease(
    db: Connection, group: Group, room: Mapping[int, int], limit: int, now: float, until: float
) -> list[Delivery]:
    """Lease up to `limit` entries, and no more from a lane than its `room`."""
    ordered = group.topic.spec.ordered
    ids = _due(db, group, room, limit, now)
    # The longer step passes a run of delayed messages, or of those behind one key.
    for step in (_LOOKAHEAD if ordered else limit - len(ids), _CATCH_UP):
        if len(ids) < limit and _advance(db, group, step, now):
            ids = _due(db, group, room, limit, now)
        if ids:
            break
    if not ids:
        return []
    values = {"ids": encode(ids), "token": (token := secrets.randbits(47)), "until": until}
    leased = "due = :until, token = :token, count = count + 1"
    db.execute(f"UPDATE unibus_entries SET {leased} WHERE id IN {IDS}", values)
    rows = db.execute(
        "SELECT e.id, e.count, e.lane, m.id, m.headers, CAST(m.body AS BLOB), e.key IS NOT NULL"
        " AND EXISTS (SELECT 1 FROM unibus_entries WHERE grp = e.grp AND key = e.key AND id > e.id)"
        f", (SELECT body FROM {note_row('e.grp', 'e.key')} AND s.headers = e.id)"
        " FROM unibus_entries AS e LEFT JOIN unibus_messages AS m ON m.id = e.message"
        f" WHERE e.id IN {IDS}",
        values,
    ).fetchall()
    if not ordered and len(room) > 1:
        rows.sort(key=lambda row: -row[2])
    if orphans := [row[0] for row in rows if row[3] is None]:
        # Somebody deleted the message by hand. Its entry would hold back its key for ever.
        finish(db, group.topic.id, encode(orphans), now)
    return [
        Delivery(
            body,
            decode_headers(headers),
            count,
            lane if ordered else None,
            f"{group.topic.id:x}-{message}",
            (id, token),
            holds_back=bool(followed),
            note=note or "",
        )
        for id, count, lane, message, headers, body, followed, note in rows
        if message is not None
    ]


def _due(
    db: Connection, group: Group, room: Mapping[int, int], limit: int, now: float
) -> list[int]:
    lanes, ordered = list(room), group.topic.spec.ordered
    if len(lanes) > 1:
        rows = db.execute(
            f"SELECT value, {_LANE_DUE} AS due FROM json_each(:lanes) AS lanes"
            f" WHERE due <= :now ORDER BY {'due' if ordered else 'value DESC'} LIMIT :limit",
            {"grp": group.id, "lanes": encode(lanes), "now": now, "limit": limit},
        )
        lanes = [lane for lane, _ in rows]
    ids: list[int] = []
    for index, lane in enumerate(lanes):
        # Partitions share the limit, so that one of them cannot fill the worker.
        share = math.ceil((limit - len(ids)) / (len(lanes) - index if ordered else 1))
        (found,) = db.execute(
            "SELECT json_group_array(id) FROM (SELECT id FROM unibus_entries"
            " WHERE grp = ? AND lane = ? AND due <= ? ORDER BY due, id LIMIT ?)",
            (group.id, lane, now, min(share, room[lane])),
        ).fetchone()
        ids += json.loads(found)
    return ids


def _advance(db: Connection, group: Group, count: int, now: float) -> bool:
    """Move the cursor over the next messages, making an entry for each."""
    # A delayed message with a backlog behind it waits here, and is not delivered just to be parked.
    # It expires one retention after it falls due, which gives its time away.
    added = db.execute(
        "INSERT INTO unibus_entries (grp, message, lane, key, due)"
        " SELECT :grp, id, lane, key, CASE WHEN key IS NOT NULL THEN NULL"
        f"  WHEN expires - :retention > stored + 1 AND id + {_LOOKAHEAD} <"
        "   (SELECT max(id) FROM unibus_messages WHERE topic = :topic)"
        "  THEN expires - :retention ELSE :now END"
        f" {_UNREAD} ORDER BY id LIMIT :count",
        {"grp": group.id, "topic": group.topic.id, "count": count, "now": now}
        | {"retention": group.topic.spec.retention},
    )
    if not added.rowcount:
        return False
    db.execute(
        "UPDATE unibus_groups SET cursor = (SELECT message FROM unibus_entries WHERE id = ?)"
        " WHERE id = ?",
        (added.lastrowid, group.id),
    )
    if group.topic.spec.ordered:
        db.execute(
            "UPDATE unibus_entries AS e SET due = :now WHERE id > :last - :added AND id ="
            " (SELECT min(id) FROM unibus_entries WHERE grp = e.grp AND key = e.key)",
            {"now": now, "last": added.lastrowid, "added": added.rowcount},
        )
    return True


def _promote(db: Connection, keys: Sequence[tuple[int, str]], now: float) -> None:
    """Let the oldest entry of each (group, key) be leased."""
    db.executemany(
        "UPDATE unibus_entries SET due = ? WHERE due IS NULL"
        " AND id = (SELECT min(id) FROM unibus_entries WHERE grp = ? AND key = ?)",
        [(now, group, key) for group, key in keys],
    )


def settle(
    db: Connection, topic: int, action: str, handles: str, due: float, note: str | None
) -> list[int]:
    """As `LeasingReceiver.apply`. `handles` has the token of each entry's lease, by its id."""
    (ids,) = db.execute(
        "SELECT json_group_array(e.id) FROM json_each(?) AS held CROSS JOIN unibus_entries AS e"
        " ON e.id = CAST(held.key AS INTEGER) AND e.token = held.value",
        (handles,),
    ).fetchone()
    kept: list[int] = json.loads(ids)
    if action == "ack":
        finish(db, topic, ids, due)
    elif note is not None:
        for entry in kept:
            write_note(db, entry, note, due)
    else:
        change = f"UPDATE unibus_entries SET {_CHANGES[action]} WHERE id IN {IDS}"
        db.execute(change, {"ids": ids, "due": due})
    return kept


def finish(db: Connection, topic: int, ids: str, now: float) -> None:
    """Delete entries of one topic, and the messages that nobody needs after that."""
    query = f"SELECT json_group_array(message) FROM unibus_entries WHERE id IN {IDS}"
    (messages,) = db.execute(query, {"ids": ids}).fetchone()
    db.execute(  # Their notes end.
        "UPDATE unibus_shelved SET body = '',"
        " expires = ? + coalesce((SELECT retention FROM unibus_topics WHERE id = ?), 0)"
        " WHERE id IN (SELECT s.id FROM json_each(?) AS ids CROSS JOIN unibus_entries AS e"
        f"  ON e.id = ids.value CROSS JOIN {note_row('e.grp', 'e.key')} AND +s.expires = 9e999)",
        (now, topic, ids),
    )
    remove_entries(db, ids, now)
    collect(db, topic, messages)


def remove_entries(db: Connection, ids: str, now: float) -> None:
    query = f"SELECT grp, key FROM unibus_entries WHERE id IN {IDS} AND key IS NOT NULL"
    keys = db.execute(query, {"ids": ids}).fetchall()
    db.execute(f"DELETE FROM unibus_entries WHERE id IN {IDS}", {"ids": ids})
    if keys:
        _promote(db, keys, now)


def collect(db: Connection, topic: int, ids: str) -> None:
    """Delete those of these messages that are neither history nor owed to any group."""
    db.execute(
        f"DELETE FROM unibus_messages AS m WHERE id IN {IDS}"
        " AND (topic IS NULL"
        "  OR id <= coalesce((SELECT horizon FROM unibus_topics WHERE id = :topic), id)"
        "  AND id <= coalesce((SELECT min(cursor) FROM unibus_groups WHERE topic = :topic), id))"
        " AND NOT EXISTS (SELECT 1 FROM unibus_entries WHERE message = m.id)",
        {"ids": ids, "topic": topic},
    )


def stats(db: Connection, group: Group, now: float) -> Stats:
    # One statement, so that the counts are of one moment.
    entries, in_flight, delayed, unread, aside, dead = db.execute(
        f"WITH aside AS (SELECT key FROM {NOTED} WHERE due > :now AND token IS NULL)"
        " SELECT count(*), total(due > :now AND token IS NOT NULL),"
        " total(due > :now AND token IS NULL OR key IN aside) + CASE WHEN EXISTS"
        f"  (SELECT 1 FROM aside) THEN (SELECT count(*) {_UNREAD} AND key IN aside) ELSE 0 END,"
        f" (SELECT count(*) {_UNREAD}), (SELECT count(*) FROM aside),"
        " (SELECT count(*) FROM unibus_shelved WHERE grp = :grp AND kind = 'dead')"
        " FROM unibus_entries WHERE grp = :grp",
        {"grp": group.id, "topic": group.topic.id, "now": now},
    ).fetchone()
    in_flight, delayed = int(in_flight), int(delayed)
    ready = unread + entries - in_flight - delayed
    return Stats(ready, in_flight, delayed, dead, _oldest_age(db, group, now), keys_aside=aside)


def _oldest_age(db: Connection, group: Group, now: float) -> float:
    # A message expires one retention after it falls due. The log is in that order but for delays.
    horizon = now + group.topic.spec.retention
    # One of a key that was set aside falls due with the key.
    expires = (
        "max(m.expires, coalesce((SELECT coalesce((SELECT due + :horizon - :now FROM unibus_entries"
        f" WHERE id = CAST(s.headers AS INTEGER)), expires) FROM {note_row(':grp', 'm.key')}),"
        " 0)) AS ends"
    )
    (soonest,) = db.execute(
        f"SELECT min(ends) FROM (SELECT {expires} FROM unibus_entries AS e"
        "  CROSS JOIN unibus_messages AS m ON m.id = e.message"
        "  WHERE e.grp = :grp AND (e.token IS NOT NULL OR coalesce(e.due, 0) <= :now)"
        f" UNION ALL SELECT * FROM (SELECT {expires} {_UNREAD} AND ends <= :horizon"
        f"  ORDER BY id LIMIT {_LOOKAHEAD}))",
        {"grp": group.id, "topic": group.topic.id, "now": now, "horizon": horizon},
    ).fetchone()
    return 0.0 if soonest is None else max(0.0, float(horizon - soonest))


# Keys that are set aside. The key's first entry is due at the note's time. The note is a row of
# `unibus_shelved` whose `headers` is that entry's id. Retention spares a key that has such a row,
# and the row outlasts its entry by one retention, so that the key's old messages get their turn.

NOTED = (
    "unibus_shelved AS s CROSS JOIN unibus_entries AS head ON head.id = CAST(s.headers AS INTEGER)"
    " AND s.grp = :grp AND s.kind GLOB 'key/*'"
)
"""The notes of a group, each with its entry."""


def note_row(group: str, key: str) -> str:
    """The row of a key, given as SQL, if it has one."""
    return f"unibus_shelved AS s WHERE s.grp = {group} AND s.kind = 'key/' || {key}"


def write_note(db: Connection, entry: int, note: str, due: float) -> None:
    query = "SELECT grp, 'key/' || key FROM unibus_entries WHERE id = ?"
    row = db.execute(query, (entry,)).fetchone()
    db.execute("DELETE FROM unibus_shelved WHERE grp = ? AND kind = ?", row)
    db.execute("INSERT INTO unibus_shelved VALUES (NULL, ?, ?, 9e999, ?, ?)", (*row, entry, note))
    postpone = "UPDATE unibus_entries SET due = ?, token = NULL, count = 0 WHERE id = ?"
    db.execute(postpone, (due, entry))


def keys_aside(db: Connection, group: Group) -> list[KeyAside]:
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
        f"SELECT head.id FROM unibus_entries AS head, {note_row(':grp', ':key')}"
        " AND head.id = CAST(s.headers AS INTEGER) AND s.body = :note"
        " AND (head.token IS NULL OR head.due <= :now)",
        {"grp": group.id, "key": old.key, "note": old.note, "now": now},
    ).fetchone()
    if row is not None:
        write_note(db, row[0], note, max(until, now))
    return row is not None
