"""The console in a real browser. SQS is an emulator."""

import pytest
from playwright.async_api import expect

from support.waiting import until
from unibus import Outgoing


@pytest.fixture
async def page(viewer):
    return await viewer()


@pytest.mark.backends("sqlite", "rabbitmq", "kafka", "nats", "sqs", "postgres")
async def test_find_edit_and_redrive_a_dead_letter_then_pause_and_resume(page, shop):
    await shop.fail("no such card", Outgoing(b'{"cents": "12.50"}', key="order-7"))
    console = await shop.console(allow_actions=True, interval=1)
    await page.goto(f"{console.address}/?token={shop.token}")
    await expect(page.get_by_role("link", name="2 dead letters of billing")).to_be_visible()

    await page.get_by_role("link", name="Find").click()
    await page.get_by_role("searchbox").fill("order-7")
    await page.keyboard.press("Enter")
    await page.get_by_role("link", name="ValidationError").click()
    await page.get_by_role("link", name="Edit").click()
    await page.get_by_label("Body").fill('{"cents": 1250}')
    await page.get_by_role("button", name="Redrive with this body").click()
    await expect(page.get_by_role("heading")).to_have_text("Redrove 1 dead letter")
    await until(lambda: shop.handled == [1250])

    async def worker_is_paused():
        return "paused" in (await shop.bus.health()).warnings.get("orders/billing", "").lower()

    await page.get_by_role("link", name="Status of billing").click()
    await page.get_by_role("button", name="Pause").click()
    await expect(page.locator("#head .pill", has_text="Paused")).to_be_visible()
    await until(worker_is_paused)
    await shop.publish("order-8", cents=8)
    await expect(page.locator(".tiles dt:text-is('Dead letters') + dd")).to_have_text("1")
    assert shop.handled == [1250]
    await page.get_by_role("button", name="Resume").click()
    await expect(page.get_by_role("button", name="Pause")).to_be_enabled()
    await until(lambda: shop.handled == [1250, 8])


@pytest.mark.backends("sqlite")
async def test_pages_update_and_filter_by_themselves_and_work_by_keyboard(page, shop):
    console = await shop.console(allow_actions=True)
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.goto(f"{console.address}/?token={shop.token}")
    await expect(page.locator("tbody .pill")).to_have_text("Idle")
    await page.keyboard.type("/nothing")
    await expect(page.get_by_text("No group matches")).to_be_visible()
    await page.get_by_role("searchbox").fill("bill")
    await shop.fail("card 1 expired", "card 2 expired", "<img src=x> " + "long" * 100)
    await page.get_by_role("link", name="3 dead letters of billing").click()

    await expect(page.locator(".letters li")).to_have_count(3)
    assert await page.locator("main img").count() == 0
    assert await page.evaluate("document.documentElement.scrollWidth") <= 360
    await page.get_by_role("searchbox").fill("expired")
    await expect(page.locator(".letters li")).to_have_count(2)
    await page.get_by_role("searchbox").blur()
    await page.keyboard.type("jx")
    await page.get_by_role("button", name="Purge selected").click()
    await page.get_by_role("button", name="Purge 1 dead letter").click()
    await expect(page.get_by_role("heading")).to_have_text("Purged 1 dead letter")
    assert await shop.dead_count() == 2

    await page.goto(f"{console.address}/topics/orders")
    await expect(page.get_by_text("Listening")).to_be_visible()
    await shop.publish("order-live", cents=9)
    await expect(page.locator("summary")).to_contain_text("order-live")
