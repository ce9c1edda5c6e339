"""TLS and SASL settings, as the keyword arguments that every aiokafka client takes."""

import asyncio
from typing import Any

from aiokafka.abc import AbstractTokenProvider

from unibus.driver import AccessDenied, ConfigError, Disconnected, Url
from unibus_kafka.client.tasks import outside
from unibus_kafka.settings import KafkaOptions


class Login:
    """Who connects, and how."""

    def __init__(self, url: Url, options: KafkaOptions) -> None:
        self._options = options
        self._username = options.username or url.username
        self._password = options.password.get_secret_value() if options.password else url.password
        tokens = sum(map(bool, (options.token, options.token_file, options.token_provider)))
        named = bool(self._username or self._password)
        self.mechanism = options.sasl or ("OAUTHBEARER" if tokens else "PLAIN" if named else None)
        self.account = f'the user "{self._username}" with SASL {self.mechanism}'
        """For errors."""
        if self.mechanism == "OAUTHBEARER":
            self.account = "the OAUTHBEARER token"
            if tokens != 1:
                raise ConfigError(
                    "SASL OAUTHBEARER needs exactly one of the options token, token_file and "
                    "token_provider."
                )
        elif options.sasl_extensions:
            raise ConfigError("The option sasl_extensions needs a token, for SASL OAUTHBEARER.")
        elif tokens:
            raise ConfigError(f"A token needs sasl=OAUTHBEARER, not {self.mechanism}.")
        elif self.mechanism and not (self._username and self._password):
            raise ConfigError(
                f"SASL {self.mechanism} needs a user name and a password, in the URL or as the "
                "options username and password."
            )

    def arguments(self) -> dict[str, Any]:
        """Reads the TLS files, so that reconnecting picks up a renewed certificate."""
        context = self._options.ssl_context()
        protocol = "SSL" if context else "PLAINTEXT"
        return {
            "ssl_context": context,
            "security_protocol": f"SASL_{protocol}" if self.mechanism else protocol,
            "sasl_mechanism": self.mechanism,
            "sasl_plain_username": self._username,
            "sasl_plain_password": self._password,
            "sasl_oauth_token_provider": _Tokens(self._options),
        }


class _Tokens(AbstractTokenProvider):  # type: ignore[misc]
    """Asked once for each new connection."""

    def __init__(self, options: KafkaOptions) -> None:
        self._options = options

    def extensions(self) -> dict[str, str]:
        return self._options.sasl_extensions

    async def token(self) -> str:
        options = self._options
        if options.token:
            return options.token.get_secret_value()
        if options.token_file:
            try:
                return (await asyncio.to_thread(options.token_file.read_text, "utf-8-sig")).strip()
            except (OSError, UnicodeError) as error:
                raise _Unreadable(
                    f"Cannot read token_file ({options.token_file}): {type(error).__name__}."
                ) from None
        assert options.token_provider is not None
        try:
            with outside():
                return await options.token_provider()
        except Exception as error:
            raise _Unavailable(f"The token_provider raised {type(error).__name__}.") from None


# To aiokafka an OSError is a failed connection, to be tried again. Anything else ends its tasks.
class _Unreadable(AccessDenied, OSError):
    pass


class _Unavailable(Disconnected, OSError):
    pass
