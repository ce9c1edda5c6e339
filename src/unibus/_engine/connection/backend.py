"""From a URL to its adapter."""

import dataclasses
import importlib
from collections.abc import Callable
from dataclasses import dataclass

from pydantic import ValidationError

from unibus._engine.conditions import Conditions
from unibus._util import plugins
from unibus.driver import Adapter, Capabilities, Clock, Config, Notices, Service, TopicSpec, Url
from unibus.driver.transport import Transport
from unibus.errors import ConfigError, Unsupported
from unibus.settings import DEFAULT_URL, Settings, invalid

_ADAPTERS = "unibus.adapters"


def installed() -> list[Adapter]:
    """Every adapter that is installed, whether or not its client library is."""
    adapters: list[Adapter] = [entry.load() for entry in plugins.registered(_ADAPTERS).values()]
    return list({adapter.name: adapter for adapter in adapters}.values())


@dataclass(frozen=True)
class Backend:
    """An adapter, and the configuration that its transports are built from."""

    adapter: Adapter
    config: Config

    @classmethod
    def choose(cls, settings: Settings, clock: Clock) -> "Backend":
        """Check the URL and the options. Imports no client library."""
        url = Url.parse(DEFAULT_URL if settings.url is None else settings.url)
        schemes = plugins.registered(_ADAPTERS)
        adapter: Adapter = plugins.load(schemes, url.scheme, "backend")
        # A table named for a backend applies to that one alone, so one file can serve them all.
        tables = {n: v for n, v in settings.options.items() if n in schemes and isinstance(v, dict)}
        common = {name: value for name, value in settings.options.items() if name not in tables}
        given = {**common, **tables.get(adapter.name, {}), **url.query}
        try:
            options = adapter.options.model_validate(given)
        except ValidationError as error:
            raise invalid(error, adapter.options, f"{adapter.name} option", "") from None
        config = Config(
            url=url,
            namespace=settings.namespace,
            options=options,
            provision=settings.provision,
            resources=settings.resources,
            clock=clock,
        )
        return cls(adapter, config)

    def transport(self, conditions: Conditions | None = None) -> Transport:
        """A new transport, not yet open."""
        if self.config.resources:
            request = "The setting resources binds existing resources"
            self.require(request, lambda has: has.existing_resources)
        module, _, name = self.adapter.transport.partition(":")
        try:
            factory: type[Transport] = getattr(importlib.import_module(module), name)
        except ModuleNotFoundError as error:
            if self.adapter.requirement is None:
                raise
            raise ConfigError(
                f"The {self.adapter.name} backend needs the module {error.name}, which is not "
                f'installed. Install the extra "{self.adapter.requirement}".'
            ) from None
        transport = factory(dataclasses.replace(self.config, notices=conditions or Notices()))
        transport.check_bindings()
        return transport

    def service(self, topic: str | None) -> Service:
        """See `Adapter.service`."""
        if self.adapter.service is not None:
            return self.adapter.service(self.config, topic)
        return Service(self.adapter.name, *next(iter(self.config.url.hosts), ()))

    def require(self, request: str, has: Callable[[Capabilities], bool]) -> None:
        """Raise `Unsupported` unless this backend has what `request` describes."""
        if not has(self.adapter.capabilities):
            others = sorted(adapter.name for adapter in installed() if has(adapter.capabilities))
            raise Unsupported(
                f"{request}, which {self.adapter.name} does not support.\n"
                f"Backends that do: {', '.join(others) or 'none'}."
            )

    def require_retention(self, who: str, retention: float) -> None:
        request = f"{who} asks to keep messages for {retention / 86_400:g} days"
        self.require(request, lambda has: retention <= (has.max_retention or retention))

    def require_topic(self, topic: TopicSpec) -> None:
        self.require_retention(f'Topic "{topic.name}"', topic.retention)
        if topic.ordered:
            self.require(f'Topic "{topic.name}" asks for order', lambda has: has.ordering)
