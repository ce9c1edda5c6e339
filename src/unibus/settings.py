"""Settings: from arguments, then `UNIBUS_*` variables, then `unibus.toml`."""

from __future__ import annotations

import contextlib
import json
import os
import re
import tomllib
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError, ValidationInfo, field_validator
from pydantic_settings import (
    BaseSettings,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from unibus._util.files import BadText, read_document
from unibus._util.text import suggest, unquoted
from unibus._util.validators import checked_name, seconds
from unibus.errors import ConfigError

DEFAULT_URL = "sqlite:///.unibus/unibus.db"

# A comma alone will not do, because it also separates the hosts of one URL.
_BETWEEN_URLS = re.compile(r"[\s,]+(?=[a-z][a-z0-9+.-]*://)", re.IGNORECASE)


class Settings(BaseSettings):
    """A bus's settings. docs/configuration.md describes each."""

    model_config = SettingsConfigDict(
        env_prefix="UNIBUS_",
        env_nested_delimiter="__",
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
    )

    url: str | None = Field(default=None, repr=False)
    """One URL, or several with spaces between them."""
    publish_policy: Literal["first", "failover", "spread", "mirror"] = "first"
    cutover: Literal["pending"] | datetime | None = None
    count_lag: float | None = None
    namespace: str = "default"
    require_url: bool = False
    provision: bool = True
    grace: float = 25.0
    publish_timeout: float = 10.0
    connect_timeout: float = 10.0
    dead_letter_retention: float = 14 * 86_400.0
    source: str = Field(default="/unibus", min_length=1, max_length=255)
    max_body_bytes: int = Field(default=16 * 2**20, gt=0)
    blob_store: str | None = Field(default=None, repr=False)
    blob_threshold: int | None = Field(default=None, ge=0)
    max_blob_bytes: int = Field(default=256 * 2**20, gt=0)
    log_payloads: bool = False
    options: dict[str, Any] = Field(default_factory=dict, repr=False)
    resources: dict[str, str] = Field(default_factory=dict)

    @property
    def urls(self) -> list[str]:
        return _BETWEEN_URLS.split(DEFAULT_URL if self.url is None else self.url)

    @field_validator("*", mode="before")
    @classmethod
    def _tidy(cls, value: Any, info: ValidationInfo) -> Any:
        value = _unquoted(value)
        name = info.field_name or ""
        if name == "url":
            return _joined(value)
        if name == "cutover":
            return _cutover(value)
        if name == "count_lag" and value is not None:
            return seconds(value, "It", zero=True)
        if cls.model_fields[name].annotation is float:
            return seconds(value, "It", zero=name == "grace")
        return checked_name(value, "namespace") if name == "namespace" else value

    @field_validator("resources")
    @classmethod
    def _check_resources(cls, resources: dict[str, str]) -> dict[str, str]:
        for target in resources:
            # TOPIC, TOPIC/GROUP or TOPIC/GROUP/dead.
            owner = target.removesuffix("/dead") if target.count("/") == 2 else target
            for name, kind in zip(owner.split("/", 1), ("topic", "group"), strict=False):
                checked_name(name, kind)
        return resources

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, env_settings, InitSettingsSource(settings_cls, _read_file())


def load_settings(arguments: Mapping[str, Any]) -> Settings:
    """The settings, given the arguments that were passed. None stands for "not passed"."""
    given = {name: value for name, value in arguments.items() if value is not None}
    try:
        settings = Settings(**given)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        variable = f"UNIBUS_{name.upper()}"
        origin = variable if os.environ.get(variable) else _file_path()
        where = "" if name in given else f" (from {origin})"
        raise invalid(error, Settings, "setting", where) from None
    except SettingsError as error:
        raise ConfigError(f"A UNIBUS_* variable must hold a JSON object: {error}.") from None
    if settings.url is None and settings.require_url:
        raise ConfigError(
            "No broker URL is set, and require_url is on. Pass one to Bus(), set UNIBUS_URL, or "
            "put url in unibus.toml."
        )
    return settings


def invalid(error: ValidationError, model: type[BaseModel], kind: str, where: str) -> ConfigError:
    """The first fault of some settings, without its value, which may be a secret."""
    fault = error.errors(include_input=False)[0]
    name = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return ConfigError(f"Unknown {kind} {name!r}{where}.{suggest(name, model.model_fields)}")
    reason = fault["msg"].removeprefix("Value error, ").rstrip(".")
    return ConfigError(f"Invalid {kind}{f' {name!r}' if name else 's'}{where}: {reason}.")


def _joined(urls: Any) -> Any:
    """A list of URLs, also one in JSON, as one text. No error quotes it: it holds secrets."""
    if isinstance(urls, str) and urls.startswith("["):
        try:
            urls = json.loads(urls)
        except ValueError:
            raise ValueError("A list of URLs must be JSON, or have spaces between them") from None
    if not isinstance(urls, list | tuple):
        return urls
    if not urls or not all(isinstance(url, str) for url in urls):
        raise ValueError("A list must have at least one URL, and each must be text")
    for number, url in enumerate(urls, 1):
        if not _BETWEEN_URLS.match(f" {unquoted(url)}"):
            raise ValueError(f'URL {number} must start with a scheme, as in "amqp://localhost"')
    return " ".join(map(unquoted, urls))


def _cutover(value: Any) -> Any:
    if value is None or value == "pending":
        return value
    with contextlib.suppress(ValueError):
        value = datetime.fromisoformat(value) if isinstance(value, str) else value
    if not (isinstance(value, datetime) and value.tzinfo):
        raise ValueError('It must be "pending" or a time with a zone, such as 2030-01-31T09:00Z')
    return value


def _unquoted(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unquoted(item) for name, item in value.items()}
    return unquoted(value) if isinstance(value, str) else value


def _file_path() -> Path:
    return Path(unquoted(os.environ.get("UNIBUS_CONFIG", "")) or "unibus.toml")


def _read_file() -> dict[str, Any]:
    path = _file_path()
    try:
        return tomllib.loads(read_document(path))
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not os.environ.get("UNIBUS_CONFIG"):
            return {}
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except BadText as error:
        raise ConfigError(f"{path} {error}") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from None
