"""In a browser: a page says only what it knows, and an action takes what its viewer saw, once.

SQS is an emulator.
"""

import asyncio
import contextlib
import json
import re
import sqlite3
from datetime import UTC
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from playwright.async_api import expect

import localbrokers
from support.waiting import until
from unibus import NotFound, Outgoing
from unibus._admin import operations
from unibus._engine.control import presence
from unibus.bus import engine_of
from unibus.console import rendering, sampler, tails
from unibus.driver import SideQueue

pytestmark = pytest.mark.backends("sqlite", "rabbitmq")
everywhere = pytest.mark.backends("sqlite", "rabbitmq", "kafka", "nats", "sqs", "postgres")

GROUP = "/groups/orders/billing"


def link(page, name):
    return page.get_by_role("link", name=name)


def button(page, name):
    return page.get_by_role("button", name=name)


async def says(page, text):
    await expect(page.locator("body")).to_contain_text(text, use_inner_text=True)


async def lists(page, count):
    await says(page, "Read at")
    await expect(page.locator(".letters li[id]")).to_have_count(count)


async def fits(page):
    assert await page.evaluate("document.documentElement.scrollWidth <= innerWidth"), page.url


@everywhere
async def test_two_viewers_each_keep_their_list_and_purge_only_what_they_saw(viewer, shop):
    body = json.dumps({"cents": 1, "note": "answered 503", "to": "Müller", "ref": "9c404e17"})
    await shop.fail("answered 404", Outgoing(body.encode(), key="k", id="evt-404-0123456789"))
    console = await shop.console(allow_actions=True)
    ann = await viewer(console, shop.dead)
    await lists(ann, 2)
    await expect(ann.locator(".causes .text")).to_have_count(2)
    for words, found in {"Müller": "k", "404": "order-0", "evt-404-01": "k"}.items():
        await ann.get_by_role("searchbox").fill(words)
        await expect(ann.locator(".letters b.mono")).to_have_text([found])

    await ann.get_by_role("searchbox").fill("404 " * 21)
    await says(ann, "A search may have 20 words")
    await expect(link(ann, "Purge")).to_be_hidden()
    await ann.get_by_role("searchbox").fill("404")
    await link(ann, "Purge 1").click()
    await link(ann, "Cancel").click()
    await expect(ann.get_by_role("searchbox")).to_have_value("404")
    exported = (await console.get(await link(ann, "Export").get_attribute("href"))).json()

    await shop.fail(Outgoing(b'{"cents": 2, "note": "answered 404"}', key="late"))
    bob = await viewer(console, f"{shop.dead}?again=1")
    await lists(bob, 3)
    await says(ann, "0 had gone and 1 had arrived")
    await lists(ann, 1)
    await link(bob, "order-0").click()
    await link(ann, "Purge 1").click()
    await button(ann, "Purge 1 dead letter").click()
    await says(ann, "Purged 1 dead letter")
    await says(bob, "This dead letter is gone")
    await expect(link(bob, "Redrive")).to_be_hidden()
    left = await shop.bus.dead_letters("orders", "billing").list()
    assert (exported["key"], sorted(entry.key for entry in left)) == ("order-0", ["k", "late"])


@everywhere
async def test_a_redrive_happens_once_and_others_hear_of_it_and_keep_their_draft(viewer, shop):
    await shop.fail("no stock")
    console = await shop.console(allow_actions=True)
    ann, bob = await viewer(console, shop.dead), await viewer(console, shop.dead)
    await bob.locator(".causes a", has_text="no stock").click()
    await link(ann, "order-0").click()
    await link(ann, "Edit").click()
    await ann.get_by_label("Body").fill('{"cents": 77}')

    cat = await bob.context.new_page()
    await cat.goto(f"{console.address}{shop.dead}/redrive")
    async with cat.expect_request(lambda request: request.method == "POST") as sent:
        await button(cat, "Redrive 1 dead letter").dblclick()
    await says(cat, "Redrove 1 dead letter")
    again = await console.post(f"{shop.dead}/redrive", content=(await sent.value).post_data)
    assert cat.url.endswith(again.headers["location"])

    await says(bob, "This list is out of date")
    await expect(bob.locator(".letters li")).to_contain_text("Gone")
    await shop.until_dead(1)
    await link(bob, "Show the new list").click()
    await expect(bob.get_by_text("Gone")).to_be_hidden()
    await says(bob, re.compile("order-0|out of date"))

    await says(ann, "This dead letter is gone")
    await button(ann, "Redrive with this body").click()
    await expect(ann.get_by_label("Your edit")).to_have_value('{"cents": 77}')
    await ann.go_back()
    await expect(ann.locator("textarea")).to_have_value('{"cents": 77}')
    assert shop.handled == []


@pytest.mark.backends("memory", "sqlite", "rabbitmq", "kafka", "nats", "sqs", "postgres")
async def test_two_redrives_at_once_send_each_message_once(shop):
    await shop.fail("a", "b", "c")
    shop.strict = False
    async with shop.rig.bus() as one, shop.rig.bus() as other:
        redrives = [bus.dead_letters("orders", "billing").redrive() for bus in (one, other)]
        assert sorted(await asyncio.gather(*redrives)) == [0, 3]
    await until(lambda: sorted(shop.handled) == [0, 1, 2])


@pytest.mark.backends("rabbitmq", "sqs")
async def test_dead_letters_that_another_reader_hides_are_not_called_gone(viewer, shop):
    await shop.fail("no")
    runtime = engine_of(shop.bus).runtime()
    queue = SideQueue(await runtime.group("orders", "billing"))
    async with runtime.side_queues.browse(queue) as browser:
        assert await browser.next(1)
        page = await viewer(await shop.console(), shop.dead)
        await says(page, "If another reader has them")
        await expect(page.locator(".tabs .count")).to_have_text("\N{EN DASH}")
    await lists(page, 1)


async def test_a_hung_group_comes_first_and_a_double_click_pauses(viewer, shop, monkeypatch):
    monkeypatch.setattr(sampler, "_STALLED", 0.5)
    monkeypatch.setattr(presence, "_HEARTBEAT", 1.0)
    worker, freed = shop.rig.bus(grace=0), asyncio.Event()

    @worker.subscribe("orders", group="hung", concurrency=1)
    async def hang(body: bytes):
        await freed.wait()
        await asyncio.sleep(0.05)

    async with worker.running():
        await shop.bus.publish_many("orders", [b'{"cents": 1}'] * 200)
        await until(lambda: len(shop.handled) == 200)
        console = await shop.console(allow_actions=True)
        page = await viewer(console, GROUP)
        box = await button(page, "Pause").bounding_box()
        for _ in range(2):
            await page.mouse.click(box["x"] + 10, box["y"] + 10)
            await expect(button(page, "Resume")).to_be_enabled()
            await expect(button(page, "Pause")).to_be_focused()
        await page.goto(console.address)
        await expect(page.locator("tbody .pills")).to_have_text(["Stalled", "Paused"])
        finished = page.locator("tr", has_text="hung").locator("[data-label=Finished]")
        await expect(finished).to_have_text("0/s")
        freed.set()
        await expect(page.locator("tbody .pills")).to_have_text(["Paused", "Working"])
        await expect(finished).not_to_have_text("0/s")


async def test_a_tail_tells_of_its_gaps_and_a_deleted_topic_stays_deleted(
    viewer, shop, monkeypatch
):
    monkeypatch.setattr(tails, "_UNWATCHED", 1.0)
    console = await shop.console()
    tail, status = await viewer(console, "/topics/orders"), await viewer(console, GROUP)
    await says(tail, "Listening")
    await tail.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    await shop.bus.publish("orders", ('{"cents": 1, "to": "' + "ü" * 3000 + '"}').encode())
    await tail.locator("summary").click()
    await expect(tail.locator("pre.text")).to_contain_text("üü")
    await tail.locator("summary").click()

    monkeypatch.setattr(tails, "_UNWATCHED", 0)
    await says(tail, "Connecting")
    monkeypatch.setattr(tails, "_UNWATCHED", 60)
    await says(tail, "Messages may be missing")
    await expect(tail.locator("summary")).to_have_count(1)

    await shop.bus.delete_topic("orders")
    await says(status, 'There is no group "orders/billing"')
    await expect(status.locator(".tiles")).to_be_hidden()
    await says(tail, 'There is no topic "orders"')
    with pytest.raises(NotFound):
        await operations(shop.bus).topic("orders")


@pytest.mark.backends("rabbitmq")
async def test_in_an_outage_no_group_is_well_and_no_search_is_empty(viewer, shop, url):
    port = urlsplit(url).port
    proxy = shop.enter_context(localbrokers.Proxy(port))
    console = await shop.console(shop.rig.bus(url.replace(f":{port}", f":{proxy.port}")))
    page = await viewer(console)
    await expect(page.locator("tbody .pill")).to_have_text("Idle")
    proxy.refuse()
    proxy.cut()
    await expect(page.locator("tbody .pill")).to_have_text("Unknown")
    await page.goto(f"{console.address}/find?q=order-1")
    await says(page, "The search failed")
    await expect(page.get_by_text("No match")).to_be_hidden()
    proxy.accept()


@pytest.mark.backends("sqlite")
async def test_a_locked_file_is_not_taken_for_a_missing_worker(viewer, shop, url, monkeypatch):
    monkeypatch.setattr(presence, "_HEARTBEAT", 1.0)
    worker = shop.rig.bus(grace=0)

    @worker.subscribe("orders", group="slow")
    async def hang(body: bytes):
        await asyncio.Event().wait()

    async with worker.running():
        await shop.publish("order-1", cents=1)
        page = await viewer(await shop.console(), "/groups/orders/slow")
        await says(page, "Healthy")
        with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as other:
            other.execute("BEGIN IMMEDIATE")
            await says(page, re.compile("keeps the file locked|Cannot read the broker"))
            await expect(page.get_by_text("No worker", exact=True)).to_be_hidden()


async def test_find_says_how_far_it_could_look(viewer, shop, backend):
    await shop.publish("order-1", cents=1)
    page = await viewer(await shop.console(), "/find?q=order-2")
    await says(page, "No match in")
    await says(page, "reaches back to 20" if backend == "sqlite" else "Not searched in full")


async def test_an_age_is_not_rounded_down_and_has_its_exact_time(viewer, shop, monkeypatch):
    await shop.fail("no")
    [entry] = await shop.bus.dead_letters("orders", "billing").list()
    failed, console = entry.failed_at.astimezone(UTC), await shop.console()
    for age, text in {179: "2 min 59 s ago", 71 * 3600: "2 d 23 h ago"}.items():
        clock = SimpleNamespace(time=lambda age=age: failed.timestamp() + age)
        monkeypatch.setattr(rendering, "time", clock)
        shown = (await viewer(console, shop.dead)).locator(".letters time")
        await expect(shown).to_have_text(text)
        await expect(shown).to_have_attribute("title", f"{failed:%Y-%m-%d %H:%M:%S} UTC")


async def test_on_a_phone_long_names_fit_and_a_selection_says_its_size(viewer, shop):
    name, key = "a_very_long_name_" * 3, "tenant/" * 30
    absent = shop.rig.bus()

    @absent.subscribe("orders", group=name)
    async def never(body: bytes):
        pass

    await shop.fail(*(Outgoing(b"one\r\ntwo", key=f"{key}{n}") for n in range(52)))
    async with absent:
        console = await shop.console(allow_actions=True)
    page = await viewer(console)
    await page.set_viewport_size({"width": 320, "height": 700})
    for path in ("/", f"/groups/orders/{name}", "/topics/orders", f"{shop.dead}/purge", shop.dead):
        await page.goto(console.address + path)
        await says(page, "52 dead letters" if "dead" in path else name)
        await fits(page)
    await lists(page, 50)
    assert len(set(await page.locator(".letters b.mono").all_inner_texts())) == 50
    await expect(page.locator(".letters time").first).to_have_attribute("title", re.compile("UTC"))
    await page.get_by_label("Select the 50 on this page").check()
    await says(page, "52 dead letters, 50 selected")
    await page.get_by_role("searchbox").fill("tenant")
    await expect(page.locator("input:checked")).to_have_count(0)

    await page.locator(".letters a").first.click()
    await link(page, "Edit").click()
    await expect(page.get_by_label("Body")).to_have_value("one\ntwo")
    await fits(page)

    hidden = await shop.console(allow_actions=True, hide_payloads=True)
    await says(await viewer(hidden, f"{shop.dead}/purge"), "That export has no bodies")
