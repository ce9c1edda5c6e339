"""The inbox."""

import asyncio
import contextlib
import functools
import inspect
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import sqlalchemy as sa
from sqlalchemy import event, orm
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncEngine, AsyncSession

from unibus import Batch, ConfigError, Message
from unibus._api.depends import annotation_of, name_of, signature_of
from unibus._api.handlers import Handler
from unibus._codec.wire import identity
from unibus._util.faults import Fault
from unibus._util.logs import log
from unibus._util.validators import Duration, seconds
from unibus.bus import Bus, engine_of
from unibus.outbox.database import AnyEngine, Database, begin_writing
from unibus.outbox.tables import FORMAT

T = TypeVar("T")
R = TypeVar("R")
P = ParamSpec("P")

# A sweep removes more records than can have been written since the last, so it keeps up.
_SWEEP_SIZE = 1000
_SWEEP_AFTER_MESSAGES = 500
_SWEEP_AFTER_SECONDS = 60.0

_RUNNING_BUS = inspect.Parameter("_unibus_bus", inspect.Parameter.KEYWORD_ONLY, annotation=Bus)

# The session works inside a savepoint, so its commit and rollback leave the transaction open.
_SESSION: dict[str, Any] = {"join_transaction_mode": "create_savepoint", "expire_on_commit": False}
_ENDS_TRANSACTION = re.compile(r"\s*(COMMIT|END|ABORT|ROLLBACK(?!(\s+\w+)?\s+TO\b))\b", re.I)


class Inbox:
    """Runs handlers in a transaction that also records the message as handled.

    A message whose record is there is not handled again. Records are kept for `window`.
    `bus` may be None, as beside a `Router`: it is then whichever bus runs the handler.
    """

    def __init__(
        self,
        bus: Bus | None,
        engine: AnyEngine,
        *,
        schema: str | None = None,
        window: Duration = timedelta(days=14),
    ) -> None:
        if not isinstance(bus, Bus | None):
            raise ConfigError(f"Inbox takes a Bus first, not a {type(bus).__name__}.")
        self.bus = bus
        self._database = database = Database(engine, schema)
        database.require_own_connections("The inbox")
        table = database.tables.inbox
        expires_at = database.now + seconds(window, "window")
        insert = database.insert(table).values(format=FORMAT, expires_at=expires_at)
        self._record = insert.on_conflict_do_nothing().returning(table.c.entry)
        # As a subquery, the time is one value that the index can be searched for.
        expired = table.c.expires_at < sa.select(database.now).scalar_subquery()
        oldest = sa.select(table.c.entry).where(expired).order_by(table.c.expires_at)
        oldest = oldest.limit(_SWEEP_SIZE).with_for_update(skip_locked=True)
        self._sweep = table.delete().where(table.c.entry.in_(oldest))
        self._sweep_at, self._unswept = 0.0, 0
        self._sweep_trouble = Fault("Removing the inbox's old records")
        # SQLite has one writer, and its own way of waiting is to poll and then give up.
        self._thread_turn = contextlib.nullcontext() if database.is_postgres else threading.Lock()
        self._task_turns = weakref.WeakKeyDictionary[object, asyncio.Lock]()

    async def create_tables(self) -> None:
        """Create the outbox's and the inbox's tables, unless they exist."""
        await self._database.create_tables()

    def handler(
        self, function: Callable[Concatenate[T, Any, P], R]
    ) -> Callable[Concatenate[T, P], R]:
        """Give a handler a session as its second argument. Goes below `@bus.subscribe`.

        Further parameters may be dependencies, which are made before the transaction begins.
        """
        name, scope = name_of(function), sys._getframe(1).f_locals
        handler, engine = _inspect(function, scope), self._database.engine
        if handler.is_async != isinstance(engine, AsyncEngine):
            kind = "async" if handler.is_async else "plain"
            needs = "an AsyncEngine" if handler.is_async else "an Engine"
            raise ConfigError(f"The handler {name} is {kind}, so its Inbox needs {needs}.")

        def call(message: Message[Any], session: object, given: dict[str, Any]) -> Any:
            untyped: Callable[..., R] = function
            return untyped(message if handler.wants else message.payload, session, **given)

        async def in_task(message: Message[Any], /, **given: Any) -> Any:
            assert isinstance(engine, AsyncEngine)
            bus, result = given.pop(_RUNNING_BUS.name, self.bus), None
            async with self._task_turn(), engine.connect() as connection:
                if await connection.run_sync(self._claim, bus, message):
                    assert connection.sync_connection is not None
                    async with AsyncSession(connection, **_SESSION) as session:
                        with _kept_open(connection.sync_connection):
                            result = await call(message, session, given)
                            await session.commit()
                    await connection.commit()
                    await connection.run_sync(self._sweep_if_due)
            return result

        def in_thread(message: Message[Any], /, **given: Any) -> Any:
            assert isinstance(engine, sa.Engine)
            bus, result = given.pop(_RUNNING_BUS.name, self.bus), None
            with self._thread_turn, engine.connect() as connection:
                if self._claim(connection, bus, message):
                    with orm.Session(connection, **_SESSION) as session, _kept_open(connection):
                        result = call(message, session, given)
                        if inspect.iscoroutine(result):
                            result.close()
                            raise ConfigError(f"A decorator hides that {name} is async.")
                        session.commit()
                    connection.commit()
                    self._sweep_if_due(connection)
            return result

        wrapper: Any = functools.wraps(function)(in_task if handler.is_async else in_thread)
        # The bus validates by this signature: the function's own type, inside a Message.
        generic: Any = Message
        annotation = Message if handler.model is None else generic[handler.model]
        first, *others = signature_of(function).parameters.values()
        given = [
            other.replace(annotation=annotation_of(function, other.annotation, scope))
            for other in others
            if other.name in handler.needs
        ]
        if self.bus is None:
            given.append(_RUNNING_BUS)
        first = inspect.Parameter(first.name, first.POSITIONAL_ONLY, annotation=annotation)
        wrapper.__signature__ = inspect.Signature([first, *given])
        return cast("Callable[..., R]", wrapper)

    def _task_turn(self) -> contextlib.AbstractAsyncContextManager[object]:
        if self._database.is_postgres:
            return contextlib.nullcontext()
        return self._task_turns.setdefault(asyncio.get_running_loop(), asyncio.Lock())

    def _claim(self, connection: sa.Connection, bus: Bus, message: Message[Any]) -> bool:
        """Begin, and write the record. A twin waits here until this transaction has ended."""
        if message.group is None:
            raise ConfigError("The inbox needs a group: a temporary subscription has no name.")
        if getattr(connection.connection.dbapi_connection, "autocommit", None) is True:
            raise ConfigError("The inbox needs transactions, and its engine is set to AUTOCOMMIT.")
        entry = identity(bus.namespace, message.topic, message.group, message.source, message.id)
        try:
            connection.begin()
            if not self._database.is_postgres:
                begin_writing(connection)
            if connection.execute(self._record, {"entry": entry}).all():
                return True
        except SQLAlchemyError as error:
            raise self._database.translate(error) from None
        log.debug("The inbox dropped a duplicate of %r.", message.id)
        telemetry = engine_of(bus).telemetry()
        telemetry.instruments.duplicates.add(1, telemetry.attributes(message.topic, message.group))
        return False

    def _sweep_if_due(self, connection: sa.Connection) -> None:
        self._unswept += 1
        if self._unswept < _SWEEP_AFTER_MESSAGES and time.monotonic() < self._sweep_at:
            return
        self._sweep_at, self._unswept = time.monotonic() + _SWEEP_AFTER_SECONDS, 0
        try:
            if connection.execute(self._sweep).rowcount == _SWEEP_SIZE:
                self._sweep_at = 0.0
            connection.commit()
        except SQLAlchemyError as error:  # The message is handled all the same.
            self._sweep_trouble.report(self._database.translate(error))
        else:
            self._sweep_trouble.clear()


def _inspect(function: Callable[..., Any], scope: dict[str, Any]) -> Handler:
    who = f"The inbox handler {name_of(function)}"
    try:
        _, session = signature_of(function).bind_partial(None, None).arguments
    except (TypeError, ValueError):
        raise ConfigError(f"{who} must take the message and a session.") from None
    handler = Handler.inspect(functools.partial(function, **{session: None}), scope)
    if handler.wants is Batch:
        raise ConfigError(f"{who} must take one message, not a Batch.")
    return handler


@contextlib.contextmanager
def _kept_open(connection: sa.Connection) -> Iterator[None]:
    """Fail a handler that goes round its session to end the transaction, and undo its work."""
    breaches: list[ConfigError] = []

    def breach(*arguments: object) -> ConfigError:
        error = ConfigError(
            "An inbox handler must not commit or roll back its connection. Nothing was "
            "committed. The inbox commits when the handler returns."
        )
        breaches.append(error)
        return error

    def stop_commit(*arguments: object) -> None:
        # SQLAlchemy now takes the transaction for ended, and would not roll it back.
        connection.invalidate()
        raise breach()

    def screen(connection: object, cursor: object, statement: str, *rest: object) -> None:
        if _ENDS_TRANSACTION.match(statement):
            raise breach()

    guards: dict[str, Callable[..., object]]
    guards = {"commit": stop_commit, "rollback": breach, "before_cursor_execute": screen}
    for name, guard in guards.items():
        event.listen(connection, name, guard)
    try:
        yield
    except SQLAlchemyError:
        if not breaches:  # Otherwise this is only a consequence.
            raise
    finally:
        for name, guard in guards.items():
            event.remove(connection, name, guard)
    if breaches:
        raise breaches[0]
