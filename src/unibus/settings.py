"""Settings: from arguments, then `UNIBUS_*` variables, then `.env`, then `unibus.toml`."""

import contextlib
import io
import json
import os
import re
import tomllib
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from dotenv import dotenv_values
from pydantic import BaseModel, Field, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, InitSettingsSource, SettingsError

from unibus._codec.cipher import checked_keys
from unibus._util.files import BadText, read_document
from unibus._util.text import revealed, suggest, unquoted
from unibus._util.validators import checked_name, seconds
from unibus.errors import ConfigError

DEFAULT_URL = "sqlite:///.unibus/unibus.db"

# A comma alone will not do, because it also separates the hosts of one URL.
_BETWEEN_URLS = re.compile(r"[\s,]+(?=[a-z][a-z0-9+.-]*://)", re.IGNORECASE)
_ASSIGNED = re.compile(r"^[ \t]*(?:export +|set +|\$env:)?(UNIBUS_\w+)", re.I | re.MULTILINE)
_PASSING_DISKS = {
    "KUBERNETES_SERVICE_HOST": "Kubernetes",
    "ECS_CONTAINER_METADATA_URI": "ECS",
    "ECS_CONTAINER_METADATA_URI_V4": "ECS",
    "AWS_LAMBDA_FUNCTION_NAME": "Lambda",
    "K_SERVICE": "Cloud Run",
    "CLOUD_RUN_JOB": "Cloud Run",
    "CLOUD_RUN_WORKER_POOL": "Cloud Run",
    "DYNO": "Heroku",
}


class Settings(BaseSettings):
    """A bus's settings. docs/configuration.md describes each."""

    model_config = {"env_prefix": "UNIBUS_", "env_nested_delimiter": "__", "frozen": True}

    url: str | None = Field(default=None, repr=False)
    """One URL, or several with spaces between them."""
    publish_policy: Literal["first", "failover", "spread", "mirror"] = "first"
    cutover: Literal["pending"] | datetime | None = None
    count_lag: float | None = None
    namespace: str = "default"
    require_url: bool | None = None
    """None requires one where the disk does not last."""
    provision: bool = True
    grace: float = 25.0
    publish_timeout: float = 10.0
    connect_timeout: float = 10.0
    dead_letter_retention: float | None = None
    source: str = Field(default="/unibus", min_length=1, max_length=255)
    max_body_bytes: int = Field(default=16 * 2**20, gt=0)
    store: str | None = Field(default=None, repr=False)
    encryption_keys: str = Field(default="", repr=False)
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
            return _joined(_unquoted(value))
        if name == "encryption_keys":
            return checked_keys(value)
        if name == "cutover":
            return _cutover(value)
        if name in ("count_lag", "dead_letter_retention") and value is not None:
            return seconds(value, "It", zero=name == "count_lag")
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
        cls, settings_cls: type[BaseSettings], init_settings: Any, *_: Any, **others: Any
    ) -> tuple[Any, ...]:
        sources, has_url = [init_settings], "url" in init_settings()
        for variables in (layers := _variables()):
            if not has_url and "unibus_url" not in variables and "unibus_url_file" in variables:
                variables["unibus_url"] = _read_urls(variables["unibus_url_file"])
            has_url |= "unibus_url" in variables
            sources.append(source := _Variables(settings_cls))
            source.env_vars = variables
        return *sources, InitSettingsSource(settings_cls, _read_file(layers))


class _Variables(EnvSettingsSource):
    def decode_complex_value(self, field_name: str, field: Any, value: Any) -> Any:
        # As JSON, the password 1e5 would be a number, and "true" or "null" no text either.
        decoded = super().decode_complex_value(field_name, field, value)
        return decoded if isinstance(decoded, dict | list) else value


def load_settings(arguments: Mapping[str, Any]) -> Settings:
    """The settings, given the arguments that were passed. None stands for "not passed"."""
    given = {name: value for name, value in arguments.items() if value is not None}
    try:
        settings = Settings(**given)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        variable, layers = f"UNIBUS_{name.upper()}", _variables()
        real, saved = (any(n.startswith(variable.lower()) for n in layer) for layer in layers)
        origin = variable if real else f"{variable} in .env" if saved else _file_path(layers)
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


def check_default_url(settings: Settings) -> None:
    """Refuse the default of SQLite where its file, and every message in it, would vanish."""
    for variable, host in _PASSING_DISKS.items():
        if os.environ.get(variable) and settings.require_url is None:
            raise ConfigError(
                f"No broker URL is set, and on {host} the disk does not last, so SQLite would "
                "lose messages. Set UNIBUS_URL."
            )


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
    if isinstance(value, list | tuple):
        return list(map(revealed, value))
    # A secret stays exactly as it is.
    return unquoted(value) if isinstance(value, str) else revealed(value)


def _variables() -> list[dict[str, str]]:
    """Those of the process, and those of `.env`, by their names in lower case."""
    path, saved = Path(".env"), dict[str, str | None]()
    # A virtual environment may have that name, and other programs' lines any encoding.
    text = _read(path, ".env", strict=False) if path.exists() and not path.is_dir() else ""
    if names := _ASSIGNED.findall(text):
        saved = dotenv_values(stream=io.StringIO(text))
    for name in names:
        if (value := saved.get(name)) is None or re.search("[\ud800-\udfff]", value):
            raise ConfigError(f"Cannot read {name} in .env. Write NAME=VALUE, in UTF-8.")
    return [
        {n.lower(): v for n, v in layer.items() if v and n.lower().startswith("unibus_")}
        for layer in (os.environ, saved)
    ]


def _read(path: Path, name: str, *, strict: bool = True) -> str:
    try:
        return read_document(path, strict=strict)
    except OSError as error:
        raise ConfigError(f"Cannot read {name}: {error.strerror}.") from None
    except BadText as error:
        raise ConfigError(f"{name} {error}") from None


def _read_urls(path: str) -> str:
    # The path is not quoted, in case it is the URL itself.
    lines = map(unquoted, _read(Path(unquoted(path)), "UNIBUS_URL_FILE").split("\n"))
    urls = [line for line in lines if line and not line.startswith("#")]
    if not urls or not all(_BETWEEN_URLS.match(f" {url}") for url in urls):
        raise ConfigError("UNIBUS_URL_FILE must name a file that has only URLs, one on a line.")
    return " ".join(urls)


def _file_path(layers: list[dict[str, str]]) -> Path:
    return Path(unquoted((layers[1] | layers[0]).get("unibus_config", "")) or "unibus.toml")


def _read_file(layers: list[dict[str, str]]) -> dict[str, Any]:
    path = _file_path(layers)
    if not (path.exists() or any("unibus_config" in layer for layer in layers)):
        return {}
    try:
        return tomllib.loads(_read(path, str(path)))
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.") from None
