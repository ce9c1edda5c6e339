"""What the pages of one running console share, and what whoever starts it decides."""

import asyncio
import re
from dataclasses import dataclass
from typing import Any, cast

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from unibus import Bus, ConfigError
from unibus._admin.application import Application
from unibus._util.text import suggest
from unibus.console.actions import Actions
from unibus.console.readings import Readings
from unibus.console.rendering import render
from unibus.console.sampler import Row, Sampler
from unibus.console.searches import Searches
from unibus.console.tails import Tails
from unibus.console.tasks import Tasks, explained
from unibus.driver import uninterrupted

PATIENCE = 0.3
"""Seconds for which a page waits for slow work, before it appears without and fills in later."""
_TRACE_URL = re.compile(r"https?://[^\s/@]+/\S*\{trace_id\}\S*")


@dataclass(frozen=True)
class Options:
    allow_actions: bool = False
    hide_payloads: bool = False
    trace_url: str | None = None
    interval: float | None = None

    def __post_init__(self) -> None:
        for name in ("allow_actions", "hide_payloads"):
            # Such as "false", straight from a variable.
            if not isinstance(value := getattr(self, name), bool):
                raise ConfigError(f"{name} must be True or False, not {value!r}.")
        if self.trace_url is not None and not _TRACE_URL.fullmatch(self.trace_url):
            raise ConfigError(
                "The trace URL must be an http or https address with {trace_id} and without a "
                "login, such as http://localhost:16686/trace/{trace_id}."
            )

    def trace_link(self, trace_id: str | None) -> str | None:
        # Any publisher can set the header that the id comes from.
        if self.trace_url and trace_id and re.fullmatch(r"[0-9a-f]{32}", trace_id):
            return self.trace_url.replace("{trace_id}", trace_id)
        return None


class Services:
    def __init__(self, host_bus: Bus, options: Options) -> None:
        # A connection of its own: it declares nothing, and works whether or not the host's is open.
        self.bus = bus = Application(host_bus).bare_bus()
        self.options, hide = options, options.hide_payloads
        self._tasks = tasks = Tasks()
        self.sampler = Sampler(bus, options.interval)
        self.readings = Readings(bus, tasks, hide)
        self.actions = Actions(bus, host_bus, tasks, self.sampler, self.readings)
        self.tails = Tails(bus, tasks, hide)
        self.searches = Searches(bus, tasks, self.sampler, hide)

    async def run(self) -> None:
        """Connect, however long that takes, and work until cancelled."""
        while True:
            try:
                async with self.bus:
                    try:
                        self._tasks.start(self.sampler.run())
                        while True:
                            await asyncio.sleep(60)
                            self.readings.tidy()
                    finally:
                        await uninterrupted(self._tasks.close())
            except Exception as error:
                self.sampler.fail(explained(error))
                await asyncio.sleep(2)

    def page(self, request: Request, template: str, status: int = 200, **values: Any) -> Response:
        shared = {"bus": self.bus, "options": self.options, "sampler": self.sampler}
        return render(request, template, status, **shared, **values)

    def row(self, request: Request) -> Row:
        """The group that the path names."""
        topic, group = request.path_params["topic"], request.path_params["group"]
        if row := self.sampler.rows.get((topic, group)):
            return row
        raise self.unknown("group", f"{topic}/{group}", ["/".join(n) for n in self.sampler.rows])

    def unknown(self, kind: str, name: str, known: list[str]) -> HTTPException:
        if self.sampler.sampled_at is None:
            return HTTPException(503, "The console has not heard from the broker yet.")
        hint = suggest(name, known)
        return HTTPException(404, f'There is no {kind} "{name}".{hint * hint.endswith("?")}')


def services_of(request: Request) -> Services:
    return cast(Services, request.scope["unibus.services"])
