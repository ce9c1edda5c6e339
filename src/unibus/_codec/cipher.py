"""Encrypting bodies and errors. It is stored data: docs/wire-format.md specifies it."""

import base64
import contextlib
import functools
import hmac
import json
import os
import re
from collections.abc import Mapping
from typing import Any

from unibus._codec import wire
from unibus._util.text import revealed
from unibus.driver import Envelope
from unibus.errors import ConfigError, InvalidMessage

MAGIC = b"\xffUB1"
_ID, _SALT, _NONCE = slice(4, 12), slice(12, 28), slice(28, 40)
_LEAST = _NONCE.stop + 16
_KEY = re.compile(r"[A-Za-z0-9+/_-]{43}=?")


class UnknownKey(Exception):
    """Another key, which this process lacks, may open it."""


class Forged(Exception):
    """No key will ever open it."""


def new_key() -> str:
    return base64.b64encode(os.urandom(32)).decode()


def checked_keys(keys: object) -> str:
    """A list of keys, or text that lists them, as one text. No error quotes a key."""
    listed = re.findall(r"[^\s,\[\]\"']+", keys) if isinstance(keys, str) else keys
    if not isinstance(listed, list | tuple):
        raise ValueError("It must be a list of keys")
    for number, key in enumerate(texts := list(map(revealed, listed)), 1):
        if not (isinstance(key, str) and _KEY.fullmatch(key.strip())):
            raise ValueError(f'Key {number} must be 32 bytes in Base64. "unibus keygen" makes one')
    return ",".join(key.strip() for key in texts)


class Keyring:
    """The first key encrypts, and all decrypt. It may have none."""

    def __init__(self, keys: str) -> None:
        secrets = [base64.urlsafe_b64decode(f"{key}=") for key in keys.split(",") if key]
        self._keys = {hmac.digest(key, b"id", "sha256")[:8]: key for key in secrets}
        if secrets:
            try:
                from cryptography.exceptions import InvalidTag
                from cryptography.hazmat.primitives.ciphers.aead import AESGCM
            except ImportError:
                raise ConfigError('encryption_keys needs the extra "unibus[encryption]".') from None
            self._aes, self._invalid = AESGCM, InvalidTag

    def __bool__(self) -> bool:
        return bool(self._keys)

    def encrypt(self, topic: str, envelope: Envelope) -> None:
        """Encrypt an envelope's body, unless that has been done."""
        if not wire.requires(envelope.headers, wire.FEATURE_ENCRYPTION):
            if not self._keys:
                raise InvalidMessage(
                    f'Cannot publish to "{topic}": it is encrypted. Set encryption_keys.'
                )
            envelope.body = self._seal(envelope.body, _context("body", topic, envelope.headers))
            envelope.headers = wire.requiring(envelope.headers, wire.FEATURE_ENCRYPTION)

    def decrypt(self, topic: str, headers: Mapping[str, str], body: bytes) -> bytes:
        """Raises `UnknownKey` or `Forged`."""
        return self._open(body, _context("body", topic, headers))

    def readable(self, topic: str, headers: Mapping[str, str], body: bytes) -> bytes:
        """A body for an operator: decrypted if it can be, and else as it is."""
        if wire.requires(headers, wire.FEATURE_ENCRYPTION):
            with contextlib.suppress(UnknownKey, Forged):
                return self.decrypt(topic, headers, body)
        return body

    def encrypt_error(self, topic: str, headers: Mapping[str, str], error: str, trace: str) -> str:
        """The value of the header `wire.ENCRYPTED_ERROR`."""
        texts = json.dumps([error, trace]).encode()
        return base64.b64encode(self._seal(texts, _context("error", topic, headers))).decode()

    def readable_error(self, topic: str, headers: Mapping[str, str]) -> list[str] | None:
        """The error and the traceback in that header, if it is there and can be decrypted."""
        try:
            sealed = base64.b64decode(headers[wire.ENCRYPTED_ERROR])
            return list(json.loads(self._open(sealed, _context("error", topic, headers))))
        except (KeyError, ValueError, UnknownKey, Forged):
            return None

    def _seal(self, plain: bytes, context: bytes) -> bytes:
        head = MAGIC + next(iter(self._keys)) + os.urandom(_NONCE.stop - _SALT.start)
        return head + bytes(self._cipher(head).encrypt(head[_NONCE], plain, context))

    def _open(self, sealed: bytes, context: bytes) -> bytes:
        if len(sealed) < _LEAST or not sealed.startswith(MAGIC):
            raise Forged
        if sealed[_ID] not in self._keys:
            raise UnknownKey
        cipher = self._cipher(sealed)
        try:
            return bytes(cipher.decrypt(sealed[_NONCE], sealed[_NONCE.stop :], context))
        except self._invalid:
            raise Forged from None

    def _cipher(self, head: bytes) -> Any:
        # Under one key, random nonces are safe for only 2**32 messages: a day of a busy topic.
        return self._aes(hmac.digest(self._keys[head[_ID]], head[_SALT], "sha256"))


keyring = functools.lru_cache(8)(Keyring)


def _context(part: str, topic: str, headers: Mapping[str, str]) -> bytes:
    """What is authenticated, so that a body cannot pass for another message's. Copies keep it."""
    names = wire.ID, wire.TYPE, wire.KEY
    return json.dumps([part, topic, *map(headers.get, names)], separators=(",", ":")).encode()
