"""The statements on one namespace's rows.

Each stands alone and is safe to repeat, so a relay may die or freeze between any two. A row that
waits behind a failing one of its key leaves the ready range, so that no batch has to step over it.
"""

import dataclasses
import functools
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

import sqlalchemy as sa

from unibus._codec import wire
from unibus._util.text import printable
from unibus.driver.headers import from_json
from unibus.outbox.database import Database
from unibus.outbox.tables import FAILING, HELD, READY, SET_ASIDE, Row

_BATCH_BYTES = 8 * 2**20
_IDS_AT_ONCE = 1000


@dataclass(frozen=True)
class OutboxStats:
    """A namespace's rows, by state."""

    ready: int
    failing: int
    set_aside: int
    held: int
    """Those that wait behind a row of their key that is failing or set aside."""
    lag: float
    """The age in seconds of the oldest row that is ready or failing, or 0."""


@dataclass(frozen=True)
class FailedRow:
    """A message that the relay could not send."""

    id: str
    topic: str
    key: str | None
    state: Literal["failing", "set aside"]
    attempts: int
    error: str
    added_at: datetime
    headers: dict[str, str]
    body: bytes = dataclasses.field(repr=False)


@dataclass(frozen=True)
class RowFailure:
    """What to record of a row that was not sent."""

    seq: int
    state: int
    attempts: int
    due_at: float
    error: str


class Store:
    def __init__(self, database: Database, namespace: str) -> None:
        self.database = database
        self.namespace = namespace
        self._table = database.tables.outbox
        self._ours = self._table.c.namespace == namespace
        self._ours_failed = self._ours & self._table.c.state.between(FAILING, SET_ASIDE)

    # The lease

    async def take_lease(self, owner: str, seconds: float) -> bool:
        """Take or renew the right to send, unless another relay has it."""
        relays, now = self.database.tables.relays, self.database.now
        values = {"owner": owner, "expires_at": now + seconds}
        free = (relays.c.owner == owner) | (relays.c.expires_at < now)
        insert = self.database.insert(relays).values(namespace=self.namespace, **values)
        upsert = insert.on_conflict_do_update(index_elements=["namespace"], set_=values, where=free)
        return bool(await self.database.fetch(upsert.returning(relays.c.owner)))

    async def give_up_lease(self, owner: str) -> None:
        relays = self.database.tables.relays
        mine = (relays.c.namespace == self.namespace) & (relays.c.owner == owner)
        await self.database.execute(relays.delete().where(mine))

    # Relaying

    async def next_batch(self, state: int, limit: int) -> tuple[list[Row], bool]:
        """The first rows of a state that are due, and whether there was anything to do."""
        table, c = self._table, self._table.c
        heads, whole = _queries(table, self.namespace, state, limit)

        def read(connection: sa.Connection) -> tuple[list[Row], bool]:
            found = connection.execute(heads, {"now": time.time()}).all()
            if behind := [seq for seq, _, is_blocked in found if is_blocked]:
                connection.execute(table.update().where(c.seq.in_(behind)).values(state=HELD))
            wanted, total = [], 0
            for seq, size, is_blocked in found:
                if not is_blocked and total < _BATCH_BYTES:
                    wanted.append(seq)
                    total += size
            if not wanted:
                return [], bool(found)
            return [Row(*row) for row in connection.execute(whole, {"seqs": wanted})], True

        return await self.database.run(read)

    async def delete(self, seqs: Sequence[int]) -> None:
        if seqs:
            await self.database.execute(self._table.delete().where(self._table.c.seq.in_(seqs)))

    async def record(self, row_failures: Sequence[RowFailure]) -> None:
        update = self._table.update().where(self._table.c.seq == sa.bindparam("row"))

        def write(connection: sa.Connection) -> None:
            # One by one: a driver may run `executemany` as a transaction, which would hold locks.
            for failure in row_failures:
                values = dataclasses.asdict(failure)
                connection.execute(update, {"row": values.pop("seq"), **values})

        await self.database.run(write)

    async def release(self, lanes: Collection[str]) -> None:
        """Make held rows ready. Always safe: the next batch holds again what is still blocked."""
        table = self._table
        update = table.update().where(_stuck(table), table.c.state == HELD).values(state=READY)
        await self._on_each(update, table.c.lane, list(lanes))

    async def abandoned_lanes(self) -> list[str]:
        """The lanes whose rows are held behind nothing, as after a row was deleted by hand."""
        c = self._table.c
        held = sa.select(c.lane).where(self._ours, c.state == HELD)
        blocking = sa.select(c.lane).where(self._ours_failed)
        return [lane for (lane,) in await self.database.fetch(held.except_(blocking))]

    async def namespaces(self) -> list[str]:
        """Ours if it has rows, else one that has, if any."""
        c = self._table.c
        any_row = sa.select(c.namespace).limit(1)
        rows = await self.database.fetch(any_row.where(self._ours))
        return [name for (name,) in rows or await self.database.fetch(any_row)]

    # Operating

    async def stats(self) -> OutboxStats:
        c = self._table.c
        query = sa.select(c.state, sa.func.count(), sa.func.min(c.added_at))
        rows = await self.database.fetch(query.where(self._ours).group_by(c.state))
        counts, now = {state: number for state, number, _ in rows}, time.time()
        lag = max([0.0, *(now - oldest for state, _, oldest in rows if state <= FAILING)])
        ready, failing, set_aside, held = (counts.get(state, 0) for state in range(4))
        return OutboxStats(ready, failing, set_aside, held, lag)

    async def failed(self, limit: int) -> list[FailedRow]:
        query = self._table.select().where(self._ours_failed).order_by(self._table.c.seq)
        return [_failed(row) for row in await self.database.fetch(query.limit(limit))]

    async def retry(self, ids: Sequence[str] | None) -> int:
        # Not READY: the row goes on blocking its key until it has been sent.
        update = self._table.update().values(state=FAILING, attempts=0, due_at=0.0)
        return await self._on_failed(update, ids)

    async def discard(self, ids: Sequence[str]) -> int:
        delete = self._table.delete().where(self._table.c.state == SET_ASIDE)
        number = await self._on_failed(delete, ids)
        await self.release(await self.abandoned_lanes())
        return number

    async def _on_failed(self, statement: sa.Update | sa.Delete, ids: Sequence[str] | None) -> int:
        statement = statement.where(self._ours_failed)
        if ids is None:
            return await self.database.execute(statement)
        return await self._on_each(statement, self._table.c.id, sorted(set(map(printable, ids))))

    async def _on_each(self, statement: Any, column: sa.Column[str], values: list[str]) -> int:
        parts = (values[n : n + _IDS_AT_ONCE] for n in range(0, len(values), _IDS_AT_ONCE))
        return sum([await self.database.execute(statement.where(column.in_(p))) for p in parts])


@functools.lru_cache(maxsize=64)
def _queries(
    table: sa.Table, namespace: str, state: int, limit: int
) -> tuple[sa.Executable, sa.Executable]:
    """One finds the next rows and one reads them. Building them costs more than running them."""
    c = table.c
    # A range, because with equalities and no statistics PostgreSQL expects few rows, and may
    # sort the whole backlog for every batch.
    first = (
        sa.select(c.seq, c.namespace, c.state, c.due_at, c.lane)
        .add_columns(sa.func.length(c.body).label("size"))
        .where(sa.tuple_(c.namespace, c.state) >= (namespace, state))
        .order_by(c.namespace, c.state, c.due_at, c.seq)
        .limit(limit)
        .subquery()
    )
    # In the same statement, so that the rows and what blocks them come from one snapshot.
    blocked = sa.exists().where(c.lane == first.c.lane, _stuck(table), c.seq < first.c.seq)
    heads = (
        sa.select(first.c.seq, first.c.size, blocked if state == READY else sa.false())
        .where(first.c.namespace == namespace, first.c.state == state)
        .where(first.c.due_at <= sa.bindparam("now"))
        .order_by(first.c.seq)
    )
    whole = sa.select(*(c[field.name] for field in dataclasses.fields(Row)))
    return heads, whole.where(c.seq.in_(sa.bindparam("seqs", expanding=True))).order_by(c.seq)


def _stuck(table: sa.Table) -> sa.ColumnElement[bool]:
    # A partial index is used only for its own condition, spelled without a parameter.
    return table.c.state > sa.literal_column("0")


def _failed(row: Any) -> FailedRow:
    headers = from_json(row.headers) or {}
    return FailedRow(
        id=headers.get(wire.ID, row.id),
        topic=row.topic,
        key=headers.get(wire.KEY),
        state="failing" if row.state == FAILING else "set aside",
        attempts=row.attempts,
        error=row.error or "",
        added_at=datetime.fromtimestamp(row.added_at, UTC),
        headers=wire.user_headers(headers),
        body=row.body,
    )
