"""The broker's record of which topics are encrypted, so that no bus publishes clear text there.

The record is an empty topic beside the encrypted one. Every adapter can keep and look up a topic,
and a bus that only publishes needs no further connection for it.
"""

import asyncio
import time
from collections import Counter, defaultdict
from typing import Any

from unibus._api.topic import Topic, encryption_record
from unibus._codec import wire
from unibus._codec.cipher import Forged, Keyring, UnknownKey
from unibus._engine.connection.connection import Connection
from unibus._engine.connection.topology import Topology
from unibus.driver import Envelope
from unibus.errors import AccessDenied, InvalidMessage

LOOK_AGAIN = 30.0
"""Seconds within which a running publisher learns that its topic has been encrypted."""


class Encryption:
    def __init__(self, connection: Connection, topology: Topology, keys: Keyring) -> None:
        self._connection, self._topology, self.keys = connection, topology, keys
        self._known: dict[str, tuple[bool, float]] = {}
        """Whether each topic is encrypted, and until when that holds."""
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._asking: Counter[str] = Counter()

    def known(self, topic: Topic[Any] | str) -> bool | None:
        """Whether a topic is encrypted, if that needs no look at the broker."""
        name, stated = (topic, None) if isinstance(topic, str) else (topic.name, topic.encrypted)
        # A publish must not overtake those that are waiting for the answer.
        return None if name in self._asking else self._fresh(name, stated)

    async def applies(self, topic: Topic[Any] | str) -> bool:
        """Whether a topic is encrypted. If its definition says so, the broker then does too."""
        name, stated = (topic, None) if isinstance(topic, str) else (topic.name, topic.encrypted)
        self._asking[name] += 1
        try:
            async with self._locks[name]:
                if (encrypted := self._fresh(name, stated)) is None:
                    encrypted = await self._ask(name, stated)
                    self._known[name] = encrypted, time.monotonic() + LOOK_AGAIN
                return encrypted
        finally:
            self._asking -= Counter([name])

    def forget(self, name: str) -> None:
        self._known.pop(name, None)

    def _fresh(self, name: str, stated: object) -> bool | None:
        encrypted, until = self._known.get(name, (False, 0.0))
        return None if time.monotonic() > until or (stated and not encrypted) else encrypted

    async def _ask(self, name: str, stated: object) -> bool:
        record, connection = encryption_record(name), self._connection
        if connection.backend.config.resource(name) is not None:
            return bool(stated)  # It is in no namespace, and unibus creates nothing for it.
        try:
            found = await connection.call(lambda: connection.transport.describe(record.name))
        except AccessDenied as error:
            if (seen := self._known.get(name, (False,))[0]) or stated is not None:
                return seen or bool(stated)
            text = (
                f'Cannot tell whether "{name}" is encrypted. Let this account look up the topic '
                f'"{record.name}", or give the Topic encrypted=False. {error}'
            )
            if self.keys:  # Without keys it is a plain sender, whose rights may end at sending.
                raise AccessDenied(text) from None
            connection.conditions.show(name, "encryption", text, 2 * LOOK_AGAIN)
            return False
        if found is None:
            self._topology.forget(record.name)
        if stated:  # Even if it was found, since that may be on only one of several brokers.
            await self._topology.topic(record)
        return found is not None or bool(stated)


def conform(keys: Keyring, topic: str, envelope: Envelope, encrypted: bool) -> None:
    """Encrypt an envelope, or decrypt what an outbox encrypted for want of knowing better."""
    if encrypted:
        keys.encrypt(topic, envelope)
    elif wire.requires(envelope.headers, wire.FEATURE_ENCRYPTION):
        try:
            envelope.body = keys.decrypt(topic, envelope.headers, envelope.body)
        except (UnknownKey, Forged):
            raise InvalidMessage(
                f'A message for "{topic}" was added under a key that encryption_keys lacks.'
            ) from None
        envelope.headers = wire.without(envelope.headers, wire.FEATURE_ENCRYPTION)
