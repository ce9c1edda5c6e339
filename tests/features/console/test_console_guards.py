"""Who may do what, and what never reaches a page."""

import html
import json
import re

import pytest
from fastapi import FastAPI, HTTPException
from starlette.responses import RedirectResponse

from unibus import Bus, ConfigError, Outgoing
from unibus.console import app

pytestmark = pytest.mark.backends("memory")

GROUP = "/groups/orders/billing"
READS = ["/", "/find?q=a", "/metrics", "/topics/orders", GROUP, f"{GROUP}/dead/export", "/jobs/1"]
ACTIONS = [
    f"{GROUP}/{path}"
    for path in (
        "pause",
        "resume",
        "dead/redrive",
        "dead/purge",
        "dead/1",
        "keys/retry",
        "keys/give-up",
    )
]


async def test_nothing_is_shown_or_done_without_the_token(shop):
    console = await shop.console(allow_actions=True)
    for wrong in ("", "Bearer wrong", f"Basic {shop.token}"):
        console.headers["authorization"] = wrong
        answers = [await console.get(path) for path in [*READS, "/?token=%C3%A9"]]
        answers += [await console.post(f"{path}?token={shop.token}") for path in ACTIONS]
        assert {answer.status_code for answer in answers} == {401}
        assert not any(shop.bus.namespace in answer.text for answer in answers)


async def test_the_link_becomes_a_cookie_and_leaves_the_address(shop):
    console = await shop.console()
    del console.headers["authorization"]
    answer = await console.get(f"/find?token={shop.token}&by=id")
    assert (answer.status_code, answer.headers["location"]) == (303, "/find?by=id")
    assert re.search("HttpOnly.*SameSite=strict", answer.headers["set-cookie"])
    assert shop.token not in await console.showing("/", "billing")


async def test_the_server_refuses_every_action_unless_they_are_allowed(shop, caplog):
    await shop.fail("no")
    console, other = await shop.console(), await shop.console(allow_actions=True)
    fields = await other.confirmation(f"{shop.dead}/purge")
    assert [(await console.post(path, data=fields)).status_code for path in ACTIONS] == [403] * 7
    assert await shop.dead_count() == 1
    assert [group.paused for group in await shop.bus.groups()] == [False]
    assert f"Refused POST {GROUP}/pause" in caplog.text
    assert "Purge" not in await console.showing(shop.dead, "order-0")


async def test_only_known_hosts_are_answered(shop):
    console = await shop.console(hosts=["Ops.Example"])
    expected = {"ops.example:443": 200, "localhost": 200, "[::1]:80": 200}
    expected |= {"other.example": 400, "localhost.other.example": 400, "a@localhost": 400}
    answers = {host: await console.get("/", headers={"host": host}) for host in expected}
    assert {host: answer.status_code for host, answer in answers.items()} == expected


async def test_cross_site_requests_are_refused(shop):
    console = await shop.console(allow_actions=True)
    await console.showing("/", "billing")
    for headers in (
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
    ):
        assert (await console.post(f"{GROUP}/pause", headers=headers)).status_code == 403
        page = await console.get(f"/?token={shop.token}&q=a", headers=headers)
        assert page.status_code == 403
        assert 'href="?q=a"' in page.text
    assert [group.paused for group in await shop.bus.groups()] == [False]
    own = await console.post(f"{GROUP}/pause", headers={"origin": console.address})
    assert own.status_code == 303


@pytest.mark.backends("sqlite")
async def test_hidden_bodies_are_nowhere_and_cannot_be_searched_or_edited(shop):
    console = await shop.console(hide_payloads=True, allow_actions=True)
    await console.showing("/topics/orders", "Listening")
    await shop.fail(Outgoing(b'{"cents": "x", "iban": "DE89370400"}', key="order-1"))
    (ref,) = await console.refs(shop.dead, 1)
    paths = [shop.dead, f"{shop.dead}/{ref}", f"{shop.dead}/{ref}?edit=1", f"{shop.dead}/purge"]
    pages = [await console.showing(path, "order-1") for path in [*paths, "/topics/orders"]]
    pages.append(await console.showing("/find?q=order-1", "Published to"))
    assert not any("DE89" in page for page in pages)
    record = (await console.get(f"{shop.dead}/export")).json()
    assert record["key"] == "order-1"
    assert "body" not in record
    assert "DE89" not in json.dumps(record)
    for path in (shop.dead, "/topics/orders"):
        await console.showing(f"{path}?q=DE89370400", "Nothing matches")
    assert (await console.post(f"{shop.dead}/{ref}", data={"body": "{}"})).status_code == 403


async def test_text_stays_text_under_a_strict_policy(shop):
    markup = "</textarea>\"'><script>alert(1)</script>{{7*7}}"
    console = await shop.console(allow_actions=True)
    await console.showing("/topics/orders", "Listening")
    body = json.dumps({"cents": 1, "note": f"{markup}\u202e"}).encode()
    await shop.fail(Outgoing(body, key=markup, headers={"note": markup}))
    (ref,) = await console.refs(shop.dead, 1)
    one = f"{shop.dead}/{ref}"
    for path in ["/", "/find", "/topics/orders", shop.dead, one, f"{shop.dead}/purge"]:
        answer = await console.get(path, params={"q": markup, "edit": 1})
        assert markup in html.unescape(answer.text)
        assert "\u202e" not in answer.text
        assert re.findall(r"<script[^>]*>| style=|<style", answer.text) == [
            '<script src="/static/console.js">'
        ]
        assert not re.search(r'(src|href)="(https?:)?//', answer.text)
        policy = answer.headers["content-security-policy"]
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy


async def test_no_credential_of_a_message_is_on_its_page(shop):
    note = json.dumps({"cents": 1, "note": "cannot reach postgres://app:hunter2@db/shop"})
    await shop.fail(Outgoing(note.encode(), headers={"Authorization": "Bearer hunter2"}))
    console = await shop.console(hide_payloads=True)
    (ref,) = await console.refs(shop.dead, 1)
    for path in (shop.dead, f"{shop.dead}/{ref}"):
        assert "hunter2" not in await console.showing(path, "postgres://app:***@db")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"authorize": None}, "authorize="),
        ({"authorize": True}, "authorize="),
        ({"allow_actions": "false"}, "True or False"),
        ({"hosts": ["https://ops.example/"]}, "bare name"),
        ({"trace_url": "javascript:{trace_id}"}, "http or https"),
        ({"interval": 0}, "interval"),
    ],
)
def test_it_refuses_to_start_with(options, cause):
    with pytest.raises(ConfigError, match=cause):
        app(Bus("memory://"), **{"authorize": bool} | options)


async def test_mounted_under_a_prefix_the_host_decides_each_request(shop, caplog):
    async def authorize(request):
        match request.headers.get("user"):
            case None:
                return RedirectResponse("/login")
            case "expired":
                raise HTTPException(401, "Sign in again.")
            case "odd":
                return object()
            case "viewer":
                return request.method == "GET"
            case name:
                return name

    host = FastAPI()
    console = await shop.enter_async_context(app(shop.bus, authorize=authorize, allow_actions=True))
    host.mount("/ops/bus", console)
    client = await shop.serve(host)
    assert (await client.get("/ops/bus/")).headers["location"] == "/login"
    client.headers["user"] = "viewer"
    page = await client.showing(f"/ops/bus{GROUP}", "Pause")
    links = re.findall(r'(?:href|src|action)="([^"#]+)"', page)
    assert all(link.startswith("/ops/bus/") for link in links)
    assert (await client.get("/ops/bus/static/console.css")).status_code == 200
    for user, status in {"expired": 401, "odd": 403, "viewer": 403, "on-call": 303}.items():
        answer = await client.post(f"/ops/bus{GROUP}/pause", headers={"user": user})
        assert answer.status_code == status
    assert answer.headers["location"] == f"/ops/bus{GROUP}#pause"
    assert "orders/billing: pause is done, for on-call at 127.0.0.1" in caplog.text
