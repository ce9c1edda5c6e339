"""The ASGI application, and its lifetime."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from http import HTTPStatus
from typing import Self

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Router
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from unibus import Bus, ConfigError, UnibusError
from unibus._util.validators import Duration, seconds
from unibus.console import letter_pages, pages
from unibus.console.guard import Authorize, Guard
from unibus.console.services import PATIENCE, Options, Services, services_of
from unibus.console.tasks import explained
from unibus.driver import cancel_and_wait, spawn, wait_for


def app(
    bus: Bus,
    *,
    authorize: Authorize | None = None,
    hosts: Iterable[str] = (),
    allow_actions: bool = False,
    hide_payloads: bool = False,
    trace_url: str | None = None,
    interval: Duration | None = None,
) -> "Console":
    """The console for a bus's namespace, to mount in FastAPI or Starlette under any prefix.

    `authorize(request)`, plain or async, decides each request. It admits one by returning the
    user's name or True, and may return a response, such as a redirect to a login. `hosts` are the
    names by which browsers reach it, beside loopback's. `trace_url` has `{trace_id}` in it.
    """
    if not callable(authorize):
        raise ConfigError(
            "The console shows messages, and has no login of its own. Pass authorize=, a function "
            "of the request that returns the user's name, or False to refuse."
        )
    every = None if interval is None else seconds(interval, "interval")
    return Console(bus, authorize, hosts, Options(allow_actions, hide_payloads, trace_url, every))


class Console:
    """From `app`. It starts with `async with`, its own lifespan, or else its first request."""

    def __init__(
        self, bus: Bus, authorize: Authorize, hosts: Iterable[str], options: Options
    ) -> None:
        self._bus, self._options = bus, options
        self._running: tuple[Services, asyncio.Task[None]] | None = None
        files = Mount("/static", StaticFiles(packages=[("unibus.console", "static")]))
        self._pages = Starlette(
            routes=[*pages.ROUTES, *letter_pages.ROUTES, files],
            exception_handlers={HTTPException: _problem, UnibusError: _problem},
        )
        self._guard = Guard(self._serve, authorize, hosts, options.allow_actions)

    async def __aenter__(self) -> Self:
        self._services()
        return self

    async def __aexit__(self, *exception: object) -> None:
        running, self._running = self._running, None
        if running is not None:
            await cancel_and_wait([running[1]], timeout=60)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._guard(scope, receive, send)
        else:  # A router without routes refuses a WebSocket.
            await Router(lifespan=self._lifespan)(scope, receive, send)

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: object) -> AsyncIterator[None]:
        async with self:
            yield

    def _services(self) -> Services:
        # A mounted application hears of no lifespan. Then the end of the loop cancels the task.
        if self._running is None or self._running[1].done():
            services = Services(self._bus, self._options)
            self._running = services, spawn(services.run())
        return self._running[0]

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "unibus.user" in scope:  # Anybody may fetch the style, which must start nothing.
            scope["unibus.services"] = services = self._services()
            await wait_for(services.sampler.tried, PATIENCE)
        await self._pages(scope, receive, send)


async def _problem(request: Request, error: Exception) -> Response:
    status, text = 503, ""
    if isinstance(error, HTTPException):
        status, text = error.status_code, error.detail
    values = {"title": HTTPStatus(status).phrase.capitalize(), "text": text or explained(error)}
    # A page that is shown in place of another asks for that again. A download cannot.
    is_download = request.scope["path"].endswith("/export")
    retries = status == 503 and request.method == "GET" and not is_download
    return services_of(request).page(request, "problem.html", status, retries=retries, **values)
