"""Who connects, and how: the client's arguments for TLS and authentication."""

import base64
import binascii
import re
from pathlib import Path
from typing import Any

from nacl.signing import SigningKey

from unibus.driver import ConfigError, Url
from unibus_nats.settings import NatsOptions


def login(url: Url, options: NatsOptions) -> tuple[str, dict[str, Any]]:
    """How errors should name the user, and the arguments of `connect`. Reads files."""
    arguments: dict[str, Any] = {
        "tls": options.ssl_context(required=options.tls_first),
        "tls_handshake_first": options.tls_first,
    }
    ways = [url.username, options.token, options.nkey_seed, options.credentials]
    if sum(way is not None for way in ways) > 1:
        raise ConfigError(
            "Give NATS only one of: a user in the URL, token, nkey_seed and credentials."
        )
    if url.password is not None:
        arguments.update(user=url.username, password=url.password)
        return f'the user "{url.username}"', arguments
    # As in every NATS client, a user name with no password is a token, and so a secret.
    if token := options.token.get_secret_value() if options.token else url.username:
        return "the token", arguments | {"token": token}
    if options.nkey_seed:
        key = _key(options.nkey_seed.get_secret_value().strip(), "The option nkey_seed")
        public = b"\xa0" + bytes(key.verify_key)  # The prefix of a user. A checksum follows.
        name = base64.b32encode(public + binascii.crc_hqx(public, 0).to_bytes(2, "little")).decode()
        return f"the user {name}", arguments | _signing(key) | {"nkey": name}
    if options.credentials:
        return f"the user in {options.credentials}", arguments | _credentials(options.credentials)
    if options.tls_cert:
        return f"the certificate {options.tls_cert}", arguments
    return "a client with no credentials", arguments


def _credentials(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise ConfigError(f"Cannot read the option credentials: {error}") from None
    jwt = re.search(r"BEGIN NATS USER JWT-+\s+(\w[\w.=-]+)", text)
    seed = re.search(r"BEGIN USER NKEY SEED-+\s+(\w+)", text)
    if not (jwt and seed):
        raise ConfigError(f"{path} is not a NATS credentials file: it needs a user JWT and a seed.")
    return _signing(_key(seed[1], f"The seed in {path}")) | {"user_jwt_cb": jwt[1].encode}


def _signing(key: SigningKey) -> dict[str, Any]:
    """The client would sign with the package nkeys, which has no wheel."""
    return {"signature_cb": lambda nonce: base64.b64encode(key.sign(nonce.encode()).signature)}


def _key(seed: str, what: str) -> SigningKey:
    if not re.fullmatch("S[A-Z2-7]{57}", seed):
        raise ConfigError(f"{what} is not an NKey seed.")
    return SigningKey(base64.b32decode(f"{seed}======")[2:34])
