"""A small shop with dead letters, and consoles on it."""

import contextlib
import json
import os
import re
import shutil
import subprocess

import httpx2
import pytest
from playwright.async_api import async_playwright, expect
from pydantic import BaseModel

from localbrokers import Unavailable
from support.prerequisites import required
from support.waiting import PATIENCE, until, until_sync
from unibus import Outgoing, Reject, Topic
from unibus.console import app, guard, readings, server

TOKEN = "a-token-for-the-tests"
FLAGS = [
    "--headless",
    "--no-first-run",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-extensions",
    "--disable-breakpad",
    "--disable-features=OptimizationHints,OptimizationGuideOnDeviceModel,MediaRouter,Translate",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-port=0",
]
POLL_OFTEN = """{
    const later = setTimeout;
    window.setTimeout = (work, delay) => later(work, Math.min(delay, 250));
}"""


class Order(BaseModel):
    cents: int
    note: str = ""


class Shop(contextlib.AsyncExitStack):
    """The group orders/billing, which rejects an order that has a note, with that note."""

    token = TOKEN
    dead = "/groups/orders/billing/dead"

    def __init__(self, rig):
        super().__init__()
        self.rig, self.bus, self.handled, self.strict = rig, rig.bus(grace=1), [], True
        rig.delete_later("orders")

        @self.bus.subscribe(Topic("orders", Order), group="billing")
        async def charge(order: Order):
            if order.note and self.strict:
                raise Reject(order.note)
            self.handled.append(order.cents)

    async def publish(self, key, **fields):
        await self.bus.publish("orders", json.dumps(fields).encode(), key=key)

    async def fail(self, *items):
        """Make dead letters, of notes or of `Outgoing`s. A note's key is order-N."""
        items = [
            Outgoing(Order(cents=n, note=item), key=f"order-{n}") if isinstance(item, str) else item
            for n, item in enumerate(items)
        ]
        wanted = await self.dead_count() + len(items)
        await self.bus.publish_many("orders", items)
        await self.until_dead(wanted)

    async def dead_count(self):
        return (await self.bus.stats("orders", "billing")).dead

    async def until_dead(self, count):
        async def reached():
            return await self.dead_count() == count

        await until(reached, f"{count} dead letters")

    async def console(self, bus=None, **options):
        """A client that has the token, of a console on a port of its own."""
        options = {"authorize": guard.by_token(TOKEN), "interval": 0.3} | options
        return await self.serve(app(bus or self.bus, **options))

    async def serve(self, application):
        listener = self.enter_context(server.listen("127.0.0.1", 0))
        await self.enter_async_context(server.serving(application, listener))
        return await self.enter_async_context(Client(listener.getsockname()[1]))


class Client(httpx2.AsyncClient):
    def __init__(self, port):
        self.address = f"http://127.0.0.1:{port}"
        headers = {"authorization": f"Bearer {TOKEN}"}
        super().__init__(
            base_url=self.address, headers=headers, trust_env=False, verify=False, timeout=60
        )

    async def showing(self, path, text):
        """The page, once it has filled in with this text."""

        async def look():
            page = (await self.get(path)).text
            return text in page and "Reading:" not in page and page

        return await until(look, f"{text!r} on {path}")

    async def refs(self, path, count):
        page = await self.showing(path, f"<b>{count} dead letter")
        return re.findall(r'name="ref" value="(\w+)"', page)

    async def confirmation(self, path):
        """The fields of the form that confirms a redrive or a purge."""
        fields = {}
        page = await self.showing(path, 'name="seal"')
        for name, value in re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', page):
            fields.setdefault(name, []).append(value)
        return fields


@pytest.fixture
async def shop(rig):
    async with Shop(rig) as shop:
        await shop.enter_async_context(shop.bus.running())
        yield shop


@pytest.fixture(scope="session")
def chromium(tmp_path_factory):
    """The address of one browser for all tests, each of which has an event loop of its own."""
    with required():
        if (program := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
            raise Unavailable("Chromium is not on PATH. On Debian: apt-get install chromium")
    profile, quiet = tmp_path_factory.mktemp("chromium"), subprocess.DEVNULL
    # Chromium cannot start its sandbox as root.
    flags = [*FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command, port = [program, *flags, "about:blank"], profile / "DevToolsActivePort"
    with subprocess.Popen(command, stdout=quiet, stderr=quiet) as process:
        try:
            until_sync(lambda: port.exists() and "\n" in port.read_text())
            yield f"http://127.0.0.1:{port.read_text().split()[0]}"
        finally:
            process.terminate()


@pytest.fixture
async def viewer(chromium, monkeypatch):
    """Opens a page that must raise no error, and break no rule of its content security policy."""
    expect.set_options(timeout=PATIENCE * 1000)
    monkeypatch.setattr(readings, "_WHEN_CHANGED", 0.3)
    complaints = []

    async def open_page(console=None, path="/"):
        page = await (await browser.new_context()).new_page()
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on("console", lambda m: "Security Policy" in m.text and complaints.append(m.text))
        await page.add_init_script(POLL_OFTEN)
        if console is not None:
            await page.goto(f"{console.address}{path}{'&' if '?' in path else '?'}token={TOKEN}")
        return page

    async with async_playwright() as driver:
        browser = await driver.chromium.connect_over_cdp(chromium)
        yield open_page
        await browser.close()
    assert complaints == []
