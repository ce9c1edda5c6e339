"""Publishing with no relay, when the application's database is the bus's own."""

import os
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from unibus._api.topic import Topic, encryption_record, spec_of
from unibus._codec import wire
from unibus._codec.cipher import keyring
from unibus._engine.engine import Engine
from unibus._engine.publish.encryption import conform
from unibus._engine.publish.envelopes import check_publishable
from unibus.driver import Envelope, Execute, TopicSpec, Transactional, partition_for
from unibus.errors import TopicMismatch


def is_own_database(engine: Engine, database: sa.URL) -> bool:
    url = engine.backend.config.url
    if len(engine.settings.urls) > 1:
        return False
    if database.get_backend_name() == "sqlite":
        paths = database.database or "", os.path.expanduser(url.path[1:])
        return url.scheme == "sqlite" and len(set(map(os.path.realpath, paths))) == 1
    return (
        url.scheme in ("postgresql", "postgres")
        and url.addresses(5432) == [(database.host or "localhost", database.port or 5432)]
        and url.query.get("host") == database.query.get("host")
        and (url.path[1:] or url.username) == (database.database or database.username)
    )


@dataclass(frozen=True)
class Direct:
    """A message that may go straight into the bus's tables, in place of its row."""

    engine: Engine
    transport: Transactional
    topic: Topic[Any] | str
    envelope: Envelope
    row: dict[str, Any]

    def publish(self, execute: Execute, outbox: str, seq: int = 2**63 - 1) -> list[str] | None:
        """Returns the statements for after the commit, or None if it is left to the relay."""
        topic, envelope, settings = self.topic, self.envelope, self.engine.settings
        declare, named = self.transport.declare_within, isinstance(topic, str)
        wanted = TopicSpec(topic, keeps_early=True) if isinstance(topic, str) else spec_of(topic)
        if self._needs_open_bus() or not (found := declare(execute, wanted, settings.provision)):
            return None
        if not (named or wanted.fits(found)):
            raise TopicMismatch(
                f'Topic "{wanted.name}" has {wanted.shape()} here, but {found.shape()} on the bus.'
            )
        check_publishable(found, envelope, self.engine.backend)
        if found.ordered and envelope.key is not None:
            envelope.partition = partition_for(envelope.key, found.partitions)
            # It must not overtake a row of its key that waits for the relay.
            earlier = f"SELECT 1 FROM {outbox} WHERE namespace = ? AND lane = ? AND seq < ? LIMIT 1"
            if execute(earlier, (settings.namespace, self.row["lane"], seq)).fetchone():
                return None
        stated = bool(getattr(topic, "encrypted", False))
        record = spec_of(encryption_record(found.name))
        encrypted = bool(declare(execute, record, stated and settings.provision)) or stated
        conform(keyring(settings.encryption_keys), found.name, envelope, encrypted)
        return self.transport.send_within(execute, found, envelope)

    def _needs_open_bus(self) -> bool:
        """Only that declares groups, or reaches the store of slots or the blob store."""
        settings, size = self.engine.settings, len(self.envelope.body)
        limit = self.engine.backend.adapter.capabilities.max_message_bytes - wire.METADATA_ROOM
        limit -= len(self.row["headers"])
        if settings.blob_store and settings.blob_threshold is not None:
            limit = min(limit, settings.blob_threshold)
        groups = getattr(self.topic, "groups", None)
        return size > limit or wire.SLOT in self.envelope.headers or bool(groups)
