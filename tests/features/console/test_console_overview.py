"""The overview, the metrics and an outage."""

import asyncio
import re
from urllib.parse import urlsplit

import pytest
from prometheus_client.parser import text_string_to_metric_families

import localbrokers
from support.waiting import until
from unibus import Breaker
from unibus.console import charts, sampler

pytestmark = pytest.mark.backends("memory")


async def metrics(console):
    return {
        (sample.name, sample.labels.get("topic"), sample.labels.get("group")): sample.value
        for family in text_string_to_metric_families((await console.get("/metrics")).text)
        for sample in family.samples
    }


async def test_groups_come_worst_first_and_all_have_metrics(shop):
    running, absent = shop.rig.bus(grace=0), shop.rig.bus()

    @running.subscribe("orders", group="provider", breaker=Breaker(failures=1, probe=600))
    async def call(body: bytes):
        raise ConnectionError("down")

    @running.subscribe("orders", group="audit")
    @absent.subscribe("orders", group="reports")
    async def note(body: bytes):
        pass

    async with absent, running.running():
        await shop.fail("no")
        console = await shop.console()
        page = await console.showing("/", "Breaker open")
        order = re.findall('id="g/orders/(.+)"', page)
        assert order == ["provider", "reports", "billing", "audit"]
        for query, names in {"q=no+worker": order[1:2], "only=attention": order[:3]}.items():
            assert re.findall('id="g/orders/(.+)"', (await console.get(f"/?{query}")).text) == names
        assert "Its breaker is open" in (await console.get("/groups/orders/provider")).text
        found = await metrics(console)
    assert found["unibus_group_backlog", "orders", "reports"] == 1
    assert found["unibus_group_workers", "orders", "reports"] == 0
    assert found["unibus_group_dead_letters", "orders", "billing"] == 1
    assert found["unibus_group_breaker_open", "orders", "provider"] == 1


async def test_viewers_share_one_sample(shop, monkeypatch):
    calls, overview = [], sampler.overview
    monkeypatch.setattr(sampler, "overview", lambda *a: calls.append(1) or overview(*a))
    console = await shop.console(interval="1h")
    await asyncio.gather(*(console.showing(path, "billing") for path in ["/", "/metrics"] * 5))
    assert calls == [1]


@pytest.mark.backends("rabbitmq")
async def test_an_outage_is_a_banner_over_the_last_figures_and_clears(shop, url):
    port = urlsplit(url).port
    proxy = shop.enter_context(localbrokers.Proxy(port))
    await shop.fail("no")
    console = await shop.console(shop.rig.bus(url.replace(f":{port}", f":{proxy.port}")))
    await console.showing("/", "1 dead letter of billing")
    proxy.refuse()
    proxy.cut()
    assert "1 dead letter of billing" in await console.showing("/", "Cannot read the broker")
    assert await metrics(console) == {("unibus_up", None, None): 0}
    proxy.accept()

    async def cleared():
        return "Cannot read the broker" not in (await console.get("/")).text

    await until(cleared)


@pytest.mark.backends("rabbitmq")
async def test_a_refused_login_is_explained_without_the_password(shop, url):
    bus = shop.rig.bus(re.sub("//[^@]*@", "//nobody:hunter2@", url))
    assert "hunter2" not in await (await shop.console(bus)).showing("/", "Cannot read the broker")


async def test_a_wrong_name_gets_the_nearest(shop):
    console = await shop.console()
    await console.showing("/groups/orders/biling", "Did you mean &#34;orders/billing&#34;?")
    assert (await console.get("/topics/order")).status_code == 404


def test_a_history_keeps_its_start_and_its_peak_in_bounded_space():
    history = charts.History()
    for second in range(10_000):
        history.add(second, 500 if second == 77 else 1)
    assert len(history.points) <= 240
    assert (history.points[0][0], max(value for _, value in history.points)) == (0, 500)


async def test_a_schedules_page_has_its_last_and_next_tick(shop):
    bus, ticks = shop.rig.bus(), []
    bus.every(0.2, name="sweep")(lambda tick: ticks.append(tick))
    async with bus.running():
        await until(lambda: len(ticks) > 1)
        page = await (await shop.console()).showing("/groups/every.sweep/sweep", "Last tick: 2")
    assert re.search(r"0\.2s</code> in UTC.*Next tick: 2", page)
