"""In a browser: the keys that are aside, and the two actions on them."""

import asyncio

import pytest
from playwright.async_api import expect

from support.waiting import until
from unibus import Message, Retry, Topic
from unibus.console import sampler

pytestmark = pytest.mark.backends("sqlite", "nats")

GROUP = "/groups/payments/ledger"
KEY = "<img src=x>&é"


@pytest.fixture
async def ledger(shop):
    """The key `KEY` is held with a message behind it, and "slow" waits for a retry."""
    bus, topic = shop.rig.bus(grace=1), Topic("payments", ordered=True, partitions=2)
    shop.rig.delete_later("payments")
    shop.runs = []

    @bus.subscribe(topic, group="ledger", retry=Retry(9, 3600, max_delay=3600, on=OSError))
    async def book(message: Message[str]):
        shop.runs.append(message.payload)
        if message.payload != "next":
            raise (OSError if message.payload == "slow" else ValueError)("<b>private</b>")

    async def aside():
        stats = await bus.stats("payments", "ledger")
        return (stats.keys_aside, stats.delayed, stats.dead) == (2, 3, 1)

    async with bus.running():
        for payload, key in (("held", KEY), ("next", KEY), ("slow", "slow")):
            await bus.publish(topic, payload, key=key)
        await until(aside)
        yield shop


async def says(page, text):
    await expect(page.locator("body")).to_contain_text(text, use_inner_text=True)


async def test_held_keys_are_ranked_by_harm_and_shown_as_text(viewer, ledger, monkeypatch):
    monkeypatch.setattr(sampler, "_STALLED", 0)
    await ledger.fail("no stock")
    console = await ledger.console(allow_actions=True)
    page = await viewer(console)
    await expect(page.locator("tbody .name")).to_have_text(["ledger", "billing"])
    await expect(page.locator("tbody .state").first).to_have_text("Keys held")
    metrics = (await console.get("/metrics")).text
    assert 'keys_aside{topic="payments",group="ledger"} 2' in metrics
    assert 'keys_held{topic="payments",group="ledger"} 1' in metrics

    await page.goto(console.address + GROUP)
    await page.get_by_role("link", name="Show the keys").click()
    await expect(page.locator(".aside a.mono")).to_have_text([KEY, "slow"])
    for text in ("A dead letter holds it, since", "2 messages", "until", "<b>private</b>"):
        await says(page, text)
    await page.get_by_role("link", name=KEY).click()
    await says(page, "A dead letter holds it")
    await page.goto(f"{console.address}{GROUP}/dead")
    await says(page, "Holds its key")
    await page.get_by_role("link", name="Purge 1").click()
    await says(page, "A held key goes on without the purged message")
    assert "Stalled" not in (await console.get("/")).text


async def test_an_action_takes_the_wait_that_its_viewer_saw_once(viewer, ledger):
    console = await ledger.console(allow_actions=True)
    await console.showing(f"{GROUP}/keys", "Waits for a retry")
    ann, bob = [await viewer(console, f"{GROUP}/keys") for _ in range(2)]
    await ann.get_by_role("link", name="Retry now").last.click()
    fields = {"seal": await ann.locator("[name=seal]").get_attribute("value")}
    await ann.get_by_role("button", name="Retry now").click()
    await says(ann, "The key will be retried")
    await says(bob, "This list is out of date")
    await until(lambda: ledger.runs.count("slow") == 2)
    repeats = [console.post(f"{GROUP}/keys/retry", data=fields) for _ in range(3)]
    assert {answer.status_code for answer in await asyncio.gather(*repeats)} == {303}

    await bob.get_by_role("link", name="Give up").first.click()
    await ann.goto(f"{console.address}{GROUP}/keys")
    await ann.get_by_role("link", name="Retry now").first.click()
    await bob.get_by_role("button", name="Give up").click()
    await says(bob, "The key will go on")
    await until(lambda: "next" in ledger.runs)
    await console.showing(f"{GROUP}/keys?q=img", "No key that matches")
    await ann.get_by_role("button", name="Retry now").click()
    await says(ann, "has moved on")
    assert sorted(ledger.runs) == ["held", "next", "slow", "slow"]
    (entry,) = await ledger.bus.dead_letters("payments", "ledger").list()
    assert entry.error.startswith("GivenUp")


@pytest.mark.backends("sqlite")
async def test_a_read_only_console_that_hides_payloads_has_no_action_and_no_error(viewer, ledger):
    console = await ledger.console(hide_payloads=True)
    assert "private" not in await console.showing(f"{GROUP}/keys", "Waits for a retry")
    page = await viewer(console, f"{GROUP}/keys")
    await expect(page.locator(".aside li")).to_have_count(2)
    await expect(page.locator(".aside .button")).to_have_count(0)
    for verb in ("retry", "give-up"):
        for ask in (console.get, console.post):
            assert (await ask(f"{GROUP}/keys/{verb}")).status_code == 403
