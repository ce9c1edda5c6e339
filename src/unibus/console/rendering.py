"""Reading requests, and writing pages in which every value is text."""

import functools
import time
from datetime import UTC, datetime
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import jinja2
from markupsafe import Markup
from starlette.datastructures import ImmutableMultiDict
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from unibus._util.text import counted, printable
from unibus.console import bodies, charts

_MAX_FORM = 4 * 2**20

Fields = ImmutableMultiDict[str, str]


def query(request: Request) -> Fields:
    return _fields(request.scope["query_string"])


async def form(request: Request) -> Fields:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > _MAX_FORM:
            raise HTTPException(413, f"A form may have {_MAX_FORM // 2**20} MiB.")
    return _fields(bytes(data))


def _fields(data: bytes) -> Fields:
    # A key that is not UTF-8 has surrogates, and must survive the trip through a link.
    try:
        return Fields(parse_qsl(data.decode(), True, errors="surrogatepass", max_num_fields=500))
    except ValueError:
        raise HTTPException(400, "The request is not UTF-8, or has too many fields.") from None


def is_poll(request: Request) -> bool:
    """Whether the page's script is asking for news, rather than a person for the page."""
    return "x-unibus-poll" in request.headers


def is_reload(request: Request) -> bool:
    return request.headers.get("cache-control") in ("max-age=0", "no-cache")


def link(request: Request, *parts: str, **fields: object) -> str:
    """An address within the console, under whatever prefix it is mounted."""
    path = "/".join([quote(request.scope.get("root_path", "")), *map(quote, parts or [""])])
    given = {name: value for name, value in fields.items() if value}
    return f"{path}?{urlencode(given, True, errors='surrogatepass')}" if given else path


def redirect(request: Request, *parts: str, **fields: object) -> Response:
    return RedirectResponse(link(request, *parts, **fields), 303)


def render(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    html = _templates.get_template(template).render(url=functools.partial(link, request), **values)
    return Response(html.encode(errors="backslashreplace"), status, media_type="text/html")


def refusal(
    request: Request, status: int, title: str, text: str, onward: str | None = None
) -> Response:
    """A page that tells nothing about the bus. `onward` is a query with which to try again."""
    return render(request, "refusal.html", status, title=title, text=text, onward=onward)


def _visible(value: object) -> object:
    """Spell out what would be invisible, or would turn the text around it."""
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        lines = value.split("\n")
        return "\n".join("\t".join(map(printable, line.split("\t"))) for line in lines)
    return value


def _number(value: float | None) -> str:
    return "\N{EN DASH}" if value is None else f"{value:,.0f}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "\N{EN DASH}"
    parts, rest = list[str](), max(0, round(seconds))
    for unit, size in charts.TIME_UNITS.items():
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count:,} {unit}" * bool(count))
    return " ".join(parts[:2]).strip() or "0 s"


def _short(text: str, most: int = 120) -> str:
    """Keys often differ only at their end, so it is the middle that goes."""
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-most // 2 :]}"


def _moment(when: float | datetime) -> datetime:
    return when.astimezone(UTC) if isinstance(when, datetime) else datetime.fromtimestamp(when, UTC)


def _clock(when: float | datetime, pattern: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return _moment(when).strftime(pattern)


def _ago(when: float | datetime) -> str:
    seconds = time.time() - _moment(when).timestamp()
    return "just now" if seconds < 5 else f"{_duration(seconds)} ago"


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("unibus.console"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(
    number=_number,
    counted=counted,
    duration=_duration,
    short=_short,
    clock=_clock,
    ago=_ago,
    chart=charts.chart,
    sparkline=charts.sparkline,
    readable=bodies.readable,
    preview=bodies.preview,
    without_logins=bodies.without_logins,
    without_secrets=bodies.without_secrets,
)
