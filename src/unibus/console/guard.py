"""Who may ask what. Every request passes here first, whatever its path."""

import hmac
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeAlias
from urllib.parse import quote

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from unibus import ConfigError
from unibus._util.text import printable
from unibus.console.rendering import refusal
from unibus.console.tasks import log

Verdict: TypeAlias = bool | str | Response | None
Authorize: TypeAlias = Callable[[Request], Verdict | Awaitable[Verdict]]

_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_HOST = re.compile(r"([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?")
_ASSETS = re.compile(r"/static/(console\.css|console\.js|icon\.svg)")
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class Guard:
    def __init__(
        self, inner: ASGIApp, authorize: Authorize, hosts: Iterable[str], allow_actions: bool
    ) -> None:
        self._inner, self._authorize, self._allow_actions = inner, authorize, allow_actions
        self._hosts = set(_LOOPBACK)
        for host in [hosts] if isinstance(hosts, str) else hosts:
            if not (match := _HOST.fullmatch(host.strip().lower())):
                raise ConfigError(f"A host is a bare name, such as ops.example.com, not {host!r}.")
            self._hosts.add(match[1])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                caching = "no-cache" if _is_asset(request) else "no-store"
                MutableHeaders(scope=message).update(_HEADERS | {"cache-control": caching})
            await send(message)

        request = Request(scope, receive)
        try:
            answer = await self._check(request)
        except HTTPException as error:
            answer = refusal(request, error.status_code, "Not allowed", str(error.detail))
            answer.headers.update(error.headers or {})
        if answer is not None and not _reads(request):
            what = request.method, printable(scope["path"][:500])
            who = scope.get("unibus.user") or _client(request)
            log.warning("Refused %s %s from %s with status %d.", *what, who, answer.status_code)
        await (answer or self._inner)(scope, receive, send_with_headers)

    async def _check(self, request: Request) -> Response | None:
        """The answer to a request that may go no further."""
        host = _HOST.fullmatch(request.headers.get("host", "").lower())
        if host is None or host[1] not in self._hosts:
            text = "The console does not answer to this host name. See --allow-host, or hosts=."
            return Response(text, 400, media_type="text/plain")
        if _is_cross_site(request):
            onward = request.url.remove_query_params("token").query if _reads(request) else None
            text = "Another site sent your browser here, so the console did nothing."
            return refusal(request, 403, "Request from another site", text, onward)
        if _is_asset(request):  # The pages that refuse need their style too.
            return None
        verdict: object = await run_in_threadpool(self._authorize, request)
        if inspect.isawaitable(verdict):
            verdict = await verdict
        if isinstance(verdict, Response):
            return verdict
        if not (verdict is True or (isinstance(verdict, str) and verdict)):
            return refusal(request, 403, "Not allowed", "Your account may not do this.")
        name = "somebody" if verdict is True else printable(str(verdict))
        request.scope["unibus.user"] = f"{name} at {_client(request)}"
        if not (_reads(request) or self._allow_actions):
            text = "To change anything, start it with --allow-actions, or allow_actions=True."
            return refusal(request, 403, "This console is read-only", text)
        return None


def by_token(token: str) -> Authorize:
    """Admits whoever has the token: in the link, which leaves a cookie, or as a bearer."""

    def is_right(given: str) -> bool:
        return hmac.compare_digest(given.encode(errors="replace"), token.encode())

    def authorize(request: Request) -> Verdict:
        # Browsers keep cookies by host alone, and one machine may run several consoles.
        cookie = f"unibus-console-{request.headers['host'].rpartition(']')[2].partition(':')[2]}"
        if _reads(request) and is_right(request.query_params.get("token", "")):
            query = request.url.remove_query_params("token").query
            path = quote("/" + request.scope["path"].lstrip("/"))
            response = RedirectResponse(f"{path}?{query}" if query else path, 303)
            secure = request.url.scheme == "https"
            response.set_cookie(cookie, token, httponly=True, samesite="strict", secure=secure)
            return response
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if is_right(bearer if scheme.lower() == "bearer" else request.cookies.get(cookie, "")):
            return "the token's holder"
        text = (
            'Open the link that "unibus console" printed, which ends in ?token=. A program can '
            "send the token in the header Authorization: Bearer."
        )
        denial = refusal(request, 401, "This console needs its token", text)
        denial.headers["www-authenticate"] = "Bearer"
        return denial

    return authorize


def _reads(request: Request) -> bool:
    return request.method in ("GET", "HEAD")


def _is_asset(request: Request) -> bool:
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    return _reads(request) and bool(_ASSETS.fullmatch(path))


def _client(request: Request) -> str:
    return printable(request.client.host) if request.client else "an unknown address"


def _is_cross_site(request: Request) -> bool:
    """Another port of this host counts too. A request with neither header is no browser's."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers["host"]
