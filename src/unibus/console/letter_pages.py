"""A group's dead letters: listing, showing, exporting, editing, redriving and purging them."""

import asyncio
import contextlib
import json
import math
from collections.abc import AsyncIterator
from datetime import datetime
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from unibus import DeadLetter, InvalidMessage
from unibus._admin.dead_letters import brief, export_record, plain_body
from unibus._admin.edits import Edit
from unibus.console import bodies
from unibus.console.actions import record
from unibus.console.readings import MAX_ENTRIES, PAGE, Filter, Reading, ref_of
from unibus.console.rendering import Fields, form, is_poll, is_reload, query, redirect
from unibus.console.services import PATIENCE, services_of
from unibus.driver import wait_for

_MAX_WORDS = 20
_CHUNK = 2**16


class _Visit:
    """A request about one group's dead letters."""

    def __init__(self, request: Request, fields: Fields | None = None) -> None:
        self.fields = query(request) if fields is None else fields
        self.request, self.services = request, services_of(request)
        self.row = self.services.row(request)
        self.name = self.row.topic, self.row.group
        self.readings = self.services.readings.of(self.name)
        self.user: str = request.scope["unibus.user"]
        self.path = f"groups/{self.row.topic}/{self.row.group}/dead"
        self.view = {name: self.fields.get(name, "") for name in ("q", "cause", "page", "as_of")}
        """The list that the viewer came from, for links to carry along."""
        self.held = self.services.readings.held(self.name, self.view["as_of"])

    def page(self, template: str, status: int = 200, **values: Any) -> Response:
        shared = {"row": self.row, "readings": self.readings, "here": self.path, "view": self.view}
        return self.services.page(self.request, template, status, **shared, **values)

    def read_again(self) -> None:
        self.services.readings.read_again(self.name)

    def hold_latest(self) -> Reading:
        self.held = self.services.readings.hold(self.readings.latest)
        self.view["as_of"] = self.held.id
        return self.held

    def reading(self) -> Reading:
        """The one that the viewer has seen, for which no other may stand in."""
        # Entries that are named one by one are the same in any reading.
        if self.held is None and self.view["as_of"] and "ref" not in self.fields:
            raise HTTPException(410, "The list that you had open is no longer kept. Read it again.")
        return self.held or self.hold_latest()

    async def whole(self) -> Reading:
        """The same, once it has ended well."""
        await (reading := self.reading()).done.wait()
        if reading.error:
            raise HTTPException(503, f"The dead letters could not be read. {reading.error}")
        return reading


def _filter(fields: Fields) -> Filter:
    words = fields.get("q", "")
    if len(words.split()) > _MAX_WORDS:
        raise HTTPException(400, f"A search may have {_MAX_WORDS} words.")
    # Nothing ticked must not mean everything.
    if "selection" in fields and "ref" not in fields:
        raise HTTPException(400, "No dead letter is selected. Go back, and tick at least one.")
    return Filter(words, fields.get("cause", ""), fields.getlist("ref"))


async def listing(request: Request) -> Response:
    visit, polled = _Visit(request), is_poll(request)
    chosen, readings = _filter(visit.fields), visit.readings
    if "again" in visit.fields:
        visit.read_again()
        as_of = visit.hold_latest().id
        return redirect(request, visit.path, q=chosen.words, cause=chosen.cause, as_of=as_of)
    anew = not polled and (visit.held is None or is_reload(request))
    if readings.is_due(visit.row.trend.stats.dead, asked=anew):
        visit.read_again()
    # A reading that failed has shown nothing, so the next may take its place unasked.
    failed = visit.held and visit.held.error and not readings.busy
    reading, found = visit.hold_latest() if anew or failed else visit.reading(), None
    if not polled:
        await wait_for(reading.done, PATIENCE)
    complete = reading.done.is_set()
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None if polled else PATIENCE):
            found = await _list(reading, chosen, visit.view["page"][:9])
            found |= await _news(reading, readings.whole, [ref for ref, _ in found["entries"]])
    jobs = visit.services.actions.running(visit.name)
    shown: dict[str, Any] = {"causes": None, "later": None} | (found or {})
    return visit.page(
        "letters.html", reading=reading, complete=complete, chosen=chosen, jobs=jobs, **shown
    )


async def _news(reading: Reading, later: Reading | None, refs: list[str]) -> dict[str, Any]:
    """What a later reading tells of this one, and of these entries."""
    ended_well = reading.done.is_set() and not reading.error
    if later is None or later.began <= reading.began or later.partial or not ended_well:
        return {}
    left, arrived = await reading.changes(later)
    gone = set(refs) - set(await later.page(Filter(refs=refs)))
    return {"later": later, "left": left, "arrived": arrived, "gone": gone}


async def _list(reading: Reading, chosen: Filter, wanted_page: str) -> dict[str, Any]:
    causes = await reading.causes(chosen.words)
    matching = sum(cause.count for cause in causes if chosen.cause in ("", cause.ref))
    pages = max(1, math.ceil(matching / PAGE))
    number = min(pages, max(1, int(wanted_page))) if wanted_page.isdecimal() else 1
    refs = await reading.page(chosen, number) if matching else []
    entries = [(ref_of(entry.entry_id), brief(entry)) async for entry in reading.entries(refs)]
    paging = {"matching": matching, "number": number, "pages": pages}
    return {"causes": causes, "entries": entries, **paging}


async def letter(request: Request) -> Response:
    visit, ref = _Visit(request), request.path_params["ref"]
    readings, asked = visit.readings, not is_poll(request)
    # It may be newer than the reading, or have gone since.
    is_new = asked and await readings.entry(ref) is None
    if is_new or readings.is_due(visit.row.trend.stats.dead):
        visit.read_again()
    if asked:
        await wait_for(readings.latest.done, PATIENCE)
    job = visit.services.actions.jobs.get(visit.fields.get("draft", ""))
    draft, problem = (job.draft, job.error) if job and job.ref == ref else (None, None)
    busy = readings.busy
    if (entry := await readings.entry(ref)) is None:
        return visit.page("missing.html", 200 if busy else 404, busy=busy, ref=ref, draft=draft)
    return _letter_page(visit, entry, draft, problem)


def _letter_page(
    visit: _Visit, entry: DeadLetter, draft: str | None = None, problem: str | None = None
) -> Response:
    body = plain_body(entry)
    text, is_base64 = bodies.editable(body[: bodies.SHOWN])
    return visit.page(
        "letter.html",
        400 if problem else 200,
        entry=entry,
        ref=ref_of(entry.entry_id),
        body=bodies.readable(body),
        editing=draft is not None or "edit" in query(visit.request),
        draft=text if draft is None else draft,
        is_base64=is_base64,
        problem=problem,
    )


async def edit(request: Request) -> Response:
    visit, ref, fields = _Visit(request), request.path_params["ref"], await form(request)
    if visit.services.options.hide_payloads:
        raise HTTPException(403, "This console hides bodies, so it cannot edit one.")
    actions, draft = visit.services.actions, fields.get("body", "")
    if actions.begun(id := ref_of(*visit.name, ref, draft)):
        return redirect(request, "jobs", id)
    if await visit.readings.entry(ref) is None:
        await visit.readings.latest.done.wait()
    if (entry := await visit.readings.entry(ref)) is None:
        return visit.page("missing.html", 404, busy=False, ref=ref, draft=draft)
    if "body" not in fields or len(plain_body(entry)) > bodies.SHOWN:
        raise HTTPException(400, "The form has no body, or the body is too large to edit here.")
    try:
        body = bodies.edited(plain_body(entry), draft)
    except InvalidMessage as error:
        return _letter_page(visit, entry, draft, str(error))
    job = actions.edit(id, visit.user, visit.name, Edit(entry.entry_id, body), ref, draft)
    if await wait_for(job.done, 2 * PATIENCE) and job.error:
        return redirect(request, visit.path, ref, draft=job.id, **visit.view)
    return redirect(request, "jobs", job.id)


async def move(request: Request) -> Response:
    """GET shows what would be redriven or purged, and POST does that to exactly those."""
    posted, verb = request.method == "POST", request.scope["path"].rpartition("/")[2]
    visit = _Visit(request, await form(request) if posted else None)
    if not visit.services.options.allow_actions:
        raise HTTPException(403, "This console is read-only.")
    chosen, actions, given = _filter(visit.fields), visit.services.actions, visit.fields.get("seal")
    if posted and given and actions.begun(given):
        return redirect(request, "jobs", given)
    if not await wait_for(visit.reading().done, PATIENCE):
        return visit.page("missing.html", busy=True, ref=None, draft=None)
    entry_ids = await (reading := await visit.whole()).entry_ids(chosen)
    seal = ref_of(verb, reading.id, *entry_ids)
    if posted and entry_ids and given == seal:
        job = actions.move(seal, visit.user, verb, visit.name, entry_ids)
        await wait_for(job.done, PATIENCE)
        return redirect(request, "jobs", job.id)
    examples = reading.entries(await reading.page(chosen, size=5))
    return visit.page(
        "confirm.html",
        409 if posted else 200,
        verb=verb,
        chosen=chosen,
        count=len(entry_ids),
        held=len(reading.holding.intersection(entry_ids)),
        seal=seal,
        changed=posted,
        reading=reading,
        cause=next((c for c in await reading.causes() if c.ref == chosen.cause), None),
        examples=[brief(entry) async for entry in examples],
    )


async def export(request: Request) -> Response:
    visit = _Visit(request)
    chosen, reading = _filter(query(request)), await visit.whole()
    refs = await reading.page(chosen, size=MAX_ENTRIES)
    hidden = ("body", "body_encoding") if visit.services.options.hide_payloads else ()
    record(visit.user, visit.name, f"export of {len(refs):,} dead letters")

    async def lines() -> AsyncIterator[str]:
        chunk = ""
        async for entry in reading.entries(refs):
            fields = {n: v for n, v in export_record(entry).items() if n not in hidden}
            chunk += json.dumps(fields, default=datetime.isoformat) + "\n"
            if len(chunk) > _CHUNK:
                yield chunk
                chunk = ""
        yield chunk

    headers = {"content-disposition": f'attachment; filename="{".".join(visit.name)}.jsonl"'}
    return StreamingResponse(lines(), media_type="application/jsonl", headers=headers)


async def progress(request: Request) -> Response:
    services = services_of(request)
    if (job := services.actions.jobs.get(request.path_params["id"])) is None:
        raise HTTPException(404, "This process has no such action. The log says how it ended.")
    return services.page(request, "job.html", job=job)


_DEAD = "/groups/{topic}/{group}/dead"
ROUTES = [
    Route(_DEAD, listing),
    Route(f"{_DEAD}/export", export),
    Route(f"{_DEAD}/redrive", move, methods=["GET", "POST"]),
    Route(f"{_DEAD}/purge", move, methods=["GET", "POST"]),
    Route(f"{_DEAD}/{{ref}}", letter),
    Route(f"{_DEAD}/{{ref}}", edit, methods=["POST"]),
    Route("/jobs/{id}", progress),
]
