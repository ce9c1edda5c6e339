"""Reading and acting on dead letters."""

import asyncio
import base64
import html
import json
import re

import pytest

from support.waiting import until
from unibus import Outgoing
from unibus._codec import wire
from unibus._engine.state import lock
from unibus.bus import engine_of
from unibus.console import bodies, readings
from unibus.driver import GroupSpec, SideQueue, TopicSpec

pytestmark = pytest.mark.backends("memory")


async def confirm(console, path, fields):
    answer = await console.post(path, data=fields)
    assert answer.status_code == 303
    return answer.headers["location"]


async def test_a_whole_cause_is_redriven_and_logged(shop, caplog):
    await shop.fail(*(f"card {n} expired" for n in range(60)), "no stock")
    console = await shop.console(allow_actions=True)
    page = await console.showing(shop.dead, "Page 1 of 2")
    assert "card * expired" in page
    assert len(await console.refs(f"{shop.dead}?page=2", 61)) == 11
    cause = re.search(r"\?cause=(\w+)", page)[1]
    await console.showing(f"{shop.dead}/redrive?cause={cause}", "Redrive 60 dead letters?")
    fields, shop.strict = await console.confirmation(f"{shop.dead}/redrive?cause={cause}"), False
    await console.showing(await confirm(console, f"{shop.dead}/redrive", fields), "Redrove 60")
    await until(lambda: sorted(shop.handled) == list(range(60)))
    assert "card * expired" not in await console.showing(shop.dead, "no stock")
    assert re.search(r"redrive \w+ is done, with 60 of 60, for the token's holder", caplog.text)


async def test_a_purge_takes_only_what_was_confirmed(shop):
    await shop.fail("one", "two")
    console, path = await shop.console(allow_actions=True), f"{shop.dead}/purge"
    assert (await console.get(f"{path}?selection=1")).status_code == 400
    assert (await console.post(path)).status_code == 409
    stale = await console.confirmation(path)
    await shop.fail("three")
    await console.get(f"{shop.dead}?again=1")
    await console.refs(shop.dead, 3)
    refused = await console.post(path, data=stale | {"as_of": ""})
    assert (refused.status_code, await shop.dead_count()) == (409, 3)
    fields = await console.confirmation(path)
    await shop.fail("four")
    await console.showing(await confirm(console, path, fields), "Purged 3")
    (left,) = await shop.bus.dead_letters("orders", "billing").list()
    assert left.error.endswith("four")


async def test_search_and_export_pick_by_key_id_or_text(shop):
    await shop.fail("100% wrong", Outgoing('{"city": "Köln"}'.encode(), key="k-1", id="id-1"))
    console = await shop.console()
    for words, key in {"K-1": "k-1", "id-1": "k-1", "city KÖLN": "k-1", "%": "order-0"}.items():
        assert (await console.get(f"{shop.dead}/export", params={"q": words})).json()["key"] == key
    await console.showing(f"{shop.dead}?q=city+wrong", "Nothing matches")


async def test_an_invalid_edit_is_refused_and_what_was_typed_is_kept(shop):
    await shop.fail("no")
    console = await shop.console(allow_actions=True)
    (ref,) = await console.refs(shop.dead, 1)
    broken = await console.post(f"{shop.dead}/{ref}", data={"body": '{"cents": }'})
    assert "the edit is not. Expecting value: line 1 column 11" in broken.text
    page = await confirm(console, f"{shop.dead}/{ref}", {"body": '{"cents":\r\n"many"}'})
    if "/jobs/" in page:
        page = re.search(r'"([^"]+draft=\w+)"', await console.showing(page, "failed"))[1]
    assert '"many"}</textarea>' in html.unescape(await console.showing(page, "valid integer"))
    assert (await shop.dead_count(), shop.handled) == (1, [])


async def test_a_binary_key_and_body_are_shown_found_and_mended(shop, rig):
    queue = SideQueue(GroupSpec(TopicSpec("orders"), "billing"))
    headers = {wire.KEY: "k\udcff\x00", wire.ENTRY: "a/../b?\udcfe", wire.ID: "id-1"}
    await rig.send(await rig.open(), queue, b"\xff\x00\r", headers=headers)
    console = await shop.console(allow_actions=True)
    (ref,) = await console.refs(shop.dead, 1)
    page = await console.showing(f"{shop.dead}/{ref}", r"k\udcff\x00")
    assert "ff 00 0d" in page
    await console.showing(html.unescape(re.search(r'"(/find\?q=k[^"]+)"', page)[1]), ref)
    assert json.loads((await console.get(f"{shop.dead}/export")).text)["key"] == "k\udcff\x00"
    wrong = await console.post(f"{shop.dead}/{ref}", data={"body": "{}"})
    assert "not valid Base64" in wrong.text
    await confirm(
        console, f"{shop.dead}/{ref}", {"body": base64.b64encode(b'{"cents":5}').decode()}
    )
    await until(lambda: shop.handled == [5])


async def test_a_trace_has_its_link(shop, rig):
    trace, queue = "ab" * 16, SideQueue(GroupSpec(TopicSpec("orders"), "billing"))
    headers = {"traceparent": f"00-{trace}-{'cd' * 8}-01"}
    await rig.send(await rig.open(), queue, b"{}", headers=headers)
    console = await shop.console(trace_url="http://localhost/trace/{trace_id}")
    (ref,) = await console.refs(shop.dead, 1)
    await console.showing(f"{shop.dead}/{ref}", f'href="http://localhost/trace/{trace}"')


async def test_a_reading_is_bounded_and_says_so(shop, monkeypatch):
    monkeypatch.setattr(readings, "MAX_ENTRIES", 2)
    await shop.fail("a", "b", "c")
    await (await shop.console()).showing(shop.dead, "Only the first 2 are here")


@pytest.mark.backends("rabbitmq", "sqs")
async def test_consoles_and_commands_share_a_lock_where_reading_hides(shop, monkeypatch, caplog):
    await shop.fail("a", "b", "c")
    first, second = await shop.console(), await shop.console()
    await first.showing("/metrics", 'dead_letters{topic="orders",group="billing"} 3')
    shop.strict = False
    async with shop.rig.bus() as command, shop.rig.bus() as other:
        monkeypatch.setattr(lock, "_TELL_AFTER", 0)
        chosen = command.dead_letters("orders", "billing")
        async with asyncio.TaskGroup() as tasks:
            lists = [tasks.create_task(each.refs(shop.dead, 3)) for each in (first, second)]
            surveys = [tasks.create_task(other.dead_letters("orders", "billing").list())]
        assert [len(task.result()) for task in lists] == [3, 3]
        assert len(surveys[0].result()) == 3
        caplog.clear()
        runtime = engine_of(other).runtime()
        queue = SideQueue(await runtime.group("orders", "billing"))
        async with asyncio.TaskGroup() as tasks, runtime.side_queues.browse(queue) as browser:
            redrive = tasks.create_task(chosen.redrive(where=lambda e: e.key == "order-0"))
            await until(lambda: "Waiting for another reader" in caplog.text)
            assert await browser.next(3)
            assert len(await first.refs(shop.dead, 3)) == 3
            assert not redrive.done()
        assert redrive.result() == 1


def test_json_is_indented_and_no_value_changes():
    body = b'{"a" :1.10,"a":[1e400,12345678901234567890123,{ },"x\\": [,"],"b":null}'
    text = bodies.readable(body).text
    assert text.split("\n")[1:4] == ['  "a": 1.10,', '  "a": [', "    1e400,"]
    assert "".join(text.split()) == "".join(body.decode().split())


@pytest.mark.parametrize("body", [b'{"a":1}', b"one\r\ntwo", b"\n\xc2\xa0 ", b"\xff\x00", b""])
def test_a_body_that_is_left_alone_in_the_editor_keeps_its_bytes(body):
    assert bodies.edited(body, bodies.editable(body)[0].replace("\n", "\r\n")) == body
