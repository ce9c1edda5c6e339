"""The outbox."""

import contextlib
import weakref
from collections.abc import AsyncIterator, Coroutine, Generator, Iterable
from typing import Any, Self, TypeVar, Unpack

from opentelemetry import propagate

from unibus import ConfigError, InvalidMessage, Middleware, Retry
from unibus._api.message import Outgoing, PublishOptions, identified
from unibus._api.middleware import add_headers, checked_middleware, overriding, publish_through
from unibus._api.topic import Topic, spec_of
from unibus._codec import wire
from unibus._codec.cipher import keyring
from unibus._engine.engine import Engine
from unibus._engine.publish.envelopes import cancellation, check_publishable, to_envelope
from unibus._stores.dedup import store_url
from unibus._util.validators import Duration, count, seconds
from unibus.bus import Bus, engine_of
from unibus.driver import Envelope, TopicSpec, Transactional
from unibus.outbox.database import AnyEngine, Database
from unibus.outbox.relay import Relay, RelaySettings
from unibus.outbox.store import FailedRow, OutboxStats, Store
from unibus.outbox.tables import to_row
from unibus.outbox.writing import Direct, is_own_database, write

T = TypeVar("T")

_MAX_BATCH = 10_000


class MessageId(str):
    """What `Outbox.add` returns. Awaiting it is allowed, and changes nothing."""

    __slots__ = ()

    def __await__(self) -> Generator[Any, None, str]:
        yield from ()
        return str(self)


class Outbox:
    """Publishes a message if, and only if, the caller's database transaction commits.

    Opens nothing. `engine` is for the relay and the other methods here; `add` uses only the session
    that it is given. docs/outbox.md describes the options.
    """

    def __init__(
        self,
        bus: Bus,
        engine: AnyEngine,
        *,
        schema: str | None = None,
        batch_size: int = 500,
        poll_interval: Duration | None = None,
        notify: bool = True,
        lease: Duration = 5,
        retry: Retry | None = None,
        middleware: Iterable[Middleware] | None = None,
    ) -> None:
        if not isinstance(bus, Bus):
            raise ConfigError(f"Outbox takes a Bus first, not a {type(bus).__name__}.")
        if not (retry is None or isinstance(retry, Retry)):
            raise ConfigError(f"retry must be a Retry, not {type(retry).__name__}.")
        if count(batch_size, "batch_size") > _MAX_BATCH:
            raise ConfigError(f"batch_size can be at most {_MAX_BATCH}.")
        self.bus = bus
        self._database = Database(engine, schema)
        self._own: tuple[object, object] = None, None
        """The latest backend, and its transport if that is in this database."""
        self._settings = RelaySettings(
            batch_size=batch_size,
            poll_interval=seconds(0.1 if poll_interval is None else poll_interval, "poll_interval"),
            lease=seconds(lease, "lease"),
            retry=retry or Retry(),
            notify=notify and self._database.is_postgres,
        )
        chain = engine_of(bus).middleware if middleware is None else checked_middleware(middleware)
        self._middleware = overriding(chain, "publish")
        self._header_middleware = overriding(chain, "publish_headers")

    async def create_tables(self) -> None:
        """Create the outbox's and the inbox's tables, unless they exist."""
        await self._database.create_tables()

    def add(
        self,
        session: object,
        topic: Topic[T] | str,
        payload: T | bytes,
        **options: Unpack[PublishOptions],
    ) -> MessageId:
        """Validate a message, make it part of the session's transaction, and return its id.

        `session` is a `Session`, an `AsyncSession`, a `Connection` or `django.db.connection`. The
        options are those of `Bus.publish`. The bus need not be open.
        """
        engine = engine_of(self.bus)
        definition, reference = engine.registry.resolve(topic)
        item = identified(Outgoing(payload, **options))  # type: ignore[arg-type]
        add_headers(self._header_middleware, definition, [item])

        async def validate() -> Envelope:
            clock = engine.backend.config.clock
            return to_envelope(definition, engine.settings.source, item, clock)

        envelope = _at_once(publish_through(self._middleware, definition, [item], validate))
        self._check(reference, envelope)
        # Only the broker can tell of a topic that does not say. If it is clear, the relay decrypts.
        keys = keyring(engine.settings.encryption_keys)
        if definition.encrypted or (keys and definition.encrypted is None):
            keys.encrypt(definition.name, envelope)
        if "traceparent" not in envelope.headers:
            propagate.inject(envelope.headers)
        return self._write(session, reference, envelope)

    def cancel(self, session: object, topic: Topic[Any] | str, slot: str) -> MessageId:
        """Like `Bus.cancel`, if the session's transaction commits. Returns the row's id."""
        engine = engine_of(self.bus)
        envelope = cancellation(slot, engine.backend.config.clock)
        return self._write(session, engine.registry.resolve(topic)[1], envelope)

    def _write(self, session: object, topic: Topic[Any] | str, envelope: Envelope) -> MessageId:
        if wire.SLOT in envelope.headers:
            store_url(engine_of(self.bus).settings, "A slot")
        row = to_row(self.bus.namespace, topic, envelope)
        engine = engine_of(self.bus)
        if self._own[0] is not engine.backend:  # A test or a command can change the bus's URL.
            own = is_own_database(engine, self._database.engine.url)
            self._own = engine.backend, own and engine.backend.transport()
            _writers[self] = self.bus.namespace
        direct = None
        if isinstance(transport := self._own[1], Transactional):
            direct = Direct(engine, transport, topic, envelope, row)
        write(session, self._database, row, notify=self._settings.notify, direct=direct)
        return MessageId(envelope.headers[wire.ID])

    def _check(self, topic: Topic[Any] | str, envelope: Envelope) -> None:
        """Refuse now what the relay could never send, as far as that is known without a broker."""
        backend = engine_of(self.bus).backend
        if isinstance(topic, str):
            spec = TopicSpec(topic)
        else:
            backend.require_topic(spec := spec_of(topic))
        if not spec.durable:
            raise InvalidMessage(
                f'Cannot add a message for "{spec.name}": it is not durable, so it may lose what '
                "the outbox has to deliver."
            )
        check_publishable(spec, envelope, backend)

    @contextlib.asynccontextmanager
    async def relaying(self) -> AsyncIterator[Self]:
        """Open the bus, and send the committed rows of its namespace until the block ends."""
        self._database.require_own_connections("The relay")
        async with Relay(self.bus, self._store(), self._settings).running():
            yield self

    async def stats(self) -> OutboxStats:
        """Count the rows that have not been sent."""
        return await self._store().stats()

    async def failed(self, limit: int = 100) -> list[FailedRow]:
        """The oldest rows that are failing or set aside."""
        return await self._store().failed(count(limit, "limit"))

    async def retry(self, ids: Iterable[str] | None = None) -> int:
        """Have the relay try some failed rows, or all, now and with fresh attempts. Counts them."""
        return await self._store().retry(None if ids is None else _ids(ids))

    async def discard(self, ids: Iterable[str]) -> int:
        """Delete rows that are set aside, which lets their keys go on. Counts them."""
        return await self._store().discard(_ids(ids))

    def _store(self) -> Store:
        return Store(self._database, self.bus.namespace)


_writers: weakref.WeakKeyDictionary[Outbox, str] = weakref.WeakKeyDictionary()
"""The namespace that each outbox last wrote for."""


def direct_writers(bus: Bus, real: Engine) -> list[Outbox]:
    """Those that have written for a bus under test, and need no relay on its `real` engine."""
    wrote = [o for o, name in list(_writers.items()) if o.bus is bus and name == bus.namespace]
    return [outbox for outbox in wrote if is_own_database(real, outbox._database.engine.url)]


def database_of(outbox: Outbox) -> Database:
    """For the library's own modules. It may change in any release."""
    return outbox._database


def _ids(ids: Iterable[str]) -> list[str]:
    listed = [ids] if isinstance(ids, str) else list(ids)
    if not all(isinstance(id, str) for id in listed):
        raise ConfigError("ids must be the messages' ids, as text.")
    return listed


def _at_once(coroutine: Coroutine[Any, Any, T]) -> T:
    """The result of async publish middleware that never waits.

    It cannot have an event loop: one may be running already, and Django refuses queries under one.
    """
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    except RuntimeError as error:
        # asyncio has no class for this error, and the middleware's own must pass as they are.
        if "no running event loop" not in str(error):
            raise
    coroutine.close()
    raise ConfigError(
        "A publish middleware waited for something, which it cannot do in outbox.add. Give the "
        "outbox a list without it: Outbox(bus, engine, middleware=[...])."
    )
