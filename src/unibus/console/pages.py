"""The overview, a group, a topic, the search, and the metrics in Prometheus's text format."""

from collections.abc import Callable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from unibus._admin import KeyStatus
from unibus.console.readings import PAGE, ref_of
from unibus.console.rendering import form, is_poll, link, query, redirect
from unibus.console.sampler import Row, Sampler
from unibus.console.services import PATIENCE, services_of
from unibus.console.tails import KEPT
from unibus.driver import wait_for

_FIRST_SCRAPE_PATIENCE = 5.0


async def overview(request: Request) -> Response:
    services, asked = services_of(request), query(request)
    words, troubled = asked.get("q", ""), asked.get("only") == "attention"
    everything = sorted(services.sampler.rows.values(), key=Row.rank)

    def is_shown(row: Row) -> bool:
        text = " ".join([f"{row.topic}/{row.group}", *(label for label, _ in row.states)]).lower()
        return all(w in text for w in words.lower().split()) and row.needs_attention >= troubled

    shown = list(filter(is_shown, everything))
    return services.page(
        request, "overview.html", words=words, troubled=troubled, rows=shown, everything=everything
    )


async def group(request: Request) -> Response:
    services = services_of(request)
    return services.page(request, "group.html", row=services.row(request))


async def set_paused(request: Request) -> Response:
    services = services_of(request)
    row, verb = services.row(request), request.scope["path"].rpartition("/")[2]
    await services.actions.set_paused(request.scope["unibus.user"], row, verb == "pause")
    # The fragment gives the focus back to the button.
    return RedirectResponse(f"{link(request, 'groups', row.topic, row.group)}#{verb}", 303)


def seal_of(key: KeyStatus, verb: str = "") -> str:
    """Names one wait of one message, and for a retry its attempt: each can be hurried once."""
    attempt = f"{key.attempt} {key.until}" if verb == "retry" else ""
    wait = key.topic, key.group, key.key, key.id, key.entry_id, str(key.since)
    return ref_of(verb, *wait, attempt)


async def keys(request: Request) -> Response:
    services, asked = services_of(request), query(request)
    row, words = services.row(request), asked.get("q", "")
    found = [key for key in row.keys if words.strip() in key.key]
    latest = ref_of(*(seal_of(key, "retry") for key in found[:PAGE]))
    as_of = asked.get("as_of", "") if is_poll(request) else latest
    shown: dict[str, Any] = {"keys": found, "most": PAGE, "as_of": as_of, "latest": latest}
    return services.page(request, "keys.html", row=row, words=words, seal_of=seal_of, **shown)


async def end_wait(request: Request) -> Response:
    """GET shows the key that a seal names, and POST retries it or gives it up, once."""
    services, posted = services_of(request), request.method == "POST"
    row, verb = services.row(request), request.scope["path"].rpartition("/")[2]
    if not services.options.allow_actions:
        raise HTTPException(403, "This console is read-only.")
    seal = (await form(request) if posted else query(request)).get("seal", "")
    if not services.actions.begun(seal):
        key = next((key for key in row.keys if seal_of(key, verb) == seal), None)
        if key is None:
            raise HTTPException(409, "The key has moved on since you saw it, so nothing was done.")
        if not posted:
            return services.page(request, "key.html", row=row, key=key, verb=verb, seal=seal)
        job = services.actions.end_wait(seal, request.scope["unibus.user"], verb, key)
        await wait_for(job.done, PATIENCE)
    return redirect(request, "jobs", seal)


async def topic(request: Request) -> Response:
    services, name = services_of(request), request.path_params["topic"]
    if name not in services.sampler.topics:
        raise services.unknown("topic", name, services.sampler.topics)
    tail, words = services.tails.watch(name), query(request).get("q", "")
    rows = [row for row in services.sampler.rows.values() if row.topic == name]
    messages = [message for message in tail.messages if message.has(words)]
    shown: dict[str, Any] = {"tail": tail, "kept": KEPT, "words": words, "messages": messages}
    return services.page(request, "topic.html", topic=name, rows=rows, **shown)


async def find(request: Request) -> Response:
    services, asked = services_of(request), query(request)
    text, by, search = asked.get("q", ""), "id" if asked.get("by") == "id" else "key", None
    text = text if "exact" in asked else text.strip()
    if text and services.sampler.sampled_at is not None:
        key, id = (None, text) if by == "id" else (text, None)
        search = services.searches.search(key, id, asked.get("as_of") if is_poll(request) else None)
        await wait_for(search.done, PATIENCE)
    return services.page(request, "find.html", text=text, by=by, search=search, ref_of=ref_of)


async def banners(request: Request) -> Response:
    """All the news for a page that has no live parts."""
    return services_of(request).page(request, "base.html")


async def scrape(request: Request) -> Response:
    sampler = services_of(request).sampler
    await wait_for(sampler.tried, _FIRST_SCRAPE_PATIENCE)
    text = _exposition(sampler).encode(errors="backslashreplace")
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


ROUTES = [
    Route("/", overview),
    Route("/find", find),
    Route("/banners", banners),
    Route("/metrics", scrape),
    Route("/topics/{topic}", topic),
    Route("/groups/{topic}/{group}", group),
    Route("/groups/{topic}/{group}/keys", keys),
    Route("/groups/{topic}/{group}/keys/retry", end_wait, methods=["GET", "POST"]),
    Route("/groups/{topic}/{group}/keys/give-up", end_wait, methods=["GET", "POST"]),
    Route("/groups/{topic}/{group}/pause", set_paused, methods=["POST"]),
    Route("/groups/{topic}/{group}/resume", set_paused, methods=["POST"]),
]


_GAUGES: dict[str, tuple[str, Callable[[Row], float | None]]] = {
    "backlog": ("Messages that are ready, in flight or delayed.", lambda r: r.trend.backlog),
    "ready": ("Messages that wait for a worker.", lambda r: r.trend.stats.ready),
    "in_flight": ("Messages that a worker holds.", lambda r: r.trend.stats.in_flight),
    "delayed": ("Messages that are not due yet.", lambda r: r.trend.stats.delayed),
    "dead_letters": ("Dead letters.", lambda r: r.trend.stats.dead),
    "keys_aside": ("Keys that are set aside.", lambda r: r.trend.stats.keys_aside),
    "keys_held": ("Keys that a dead letter holds.", lambda r: len(r.held)),
    "oldest_age_seconds": ("Age of the oldest due message.", lambda r: r.trend.stats.oldest_age),
    "workers": ("Live workers.", lambda r: r.status.workers),
    "paused": ("1 if the group is paused.", lambda r: int(r.paused)),
    "breaker_open": ("1 if a worker's breaker is open.", lambda r: int(r.breaker_open)),
}
_HEAD = "# HELP {0} {1}\n# TYPE {0} gauge"
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def _exposition(sampler: Sampler) -> str:
    """What is unknown is left out: an autoscaler must not take it for zero, or for current."""
    up = sampler.outage is None and sampler.sampled_at is not None
    lines = [_HEAD.format("unibus_up", "1 if the broker could be sampled."), f"unibus_up {int(up)}"]
    rows = [row for row in sampler.rows.values() if up and row.error is None]
    for name, (meaning, read) in _GAUGES.items():
        lines.append(_HEAD.format(f"unibus_group_{name}", meaning))
        for row in rows:
            if (value := read(row)) is not None:
                topic, group = row.topic.translate(_ESCAPES), row.group.translate(_ESCAPES)
                lines.append(f'unibus_group_{name}{{topic="{topic}",group="{group}"}} {value}')
    return "\n".join(lines) + "\n"
