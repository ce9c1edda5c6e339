"""Early messages. Everything here runs on the connection's thread.

They are owed to a group with an empty name, whose place the topic's first groups take.
"""

from collections.abc import Sequence
from sqlite3 import Connection

from unibus.driver import EARLY_BYTES, GroupSpec
from unibus_sqlite import history, losses, queue, topology
from unibus_sqlite.schema import encode
from unibus_sqlite.topology import Topic


def begin(db: Connection, topic: Topic, now: float) -> None:
    topology.add_group(db, topic, "", history.cursor_at(db, topic, None, now), None)


def _holder(db: Connection, topic: Topic) -> tuple[int, int] | None:
    query = "SELECT id, cursor FROM unibus_groups WHERE topic = ? AND name = ''"
    row: tuple[int, int] | None = db.execute(query, (topic.id,)).fetchone()
    return row


def count(db: Connection, namespace: str, name: str) -> int | None:
    topic = topology.find_topic(db, namespace, name)
    if topic is None or (holder := _holder(db, topic)) is None:
        return None
    query = "SELECT count(*) FROM unibus_messages WHERE topic = ? AND id > ?"
    return int(db.execute(query, (topic.id, holder[1])).fetchone()[0])


def trim(db: Connection, topic: Topic, written: int) -> None:
    """Let the oldest go, after a publish."""
    if written <= EARLY_BYTES or (holder := _holder(db, topic)) is None:
        return
    query = "SELECT id, position FROM unibus_messages WHERE topic = ? AND id > ? ORDER BY id"
    rows, gone = db.execute(query, (topic.id, holder[1])), []
    while (row := rows.fetchone()) and row[1] < written - EARLY_BYTES:
        gone.append(row[0])
    rows.close()
    if gone:
        db.execute("UPDATE unibus_groups SET cursor = ? WHERE id = ?", (gone[-1], holder[0]))
        losses.add(db, holder[0], len(gone))
        queue.collect(db, topic.id, encode(gone))


def hand_over(db: Connection, namespace: str, groups: Sequence[GroupSpec], now: float) -> int:
    """Add the groups that are missing, and return how many early messages have been lost."""
    topic = topology.get_topic(db, namespace, groups[0].topic.name)
    if (holder := _holder(db, topic)) is None:
        return 0
    kept = topic._replace(horizon=holder[1], cut=0)
    for group in groups:
        if topology.find_group(db, namespace, topic.spec.name, group.name) is None:
            cursor = history.cursor_at(db, kept, group.start or 0, now)
            topology.add_group(db, topic, group.name, cursor, None)
    db.execute("DELETE FROM unibus_groups WHERE id = ?", (holder[0],))
    return sum(losses.claim(db, [holder[0]]).values())
