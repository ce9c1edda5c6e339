"""Schedules on the command line, and in real workers that come, go and are killed."""

import asyncio
import itertools
import json
from datetime import datetime

import pytest

from support.waiting import until_sync
from unibus import Bus
from unibus.bus import engine_of

NIGHTLY = """
    from unibus import Bus

    bus = Bus()

    @bus.every("30 2 29 2 *", tz="Asia/Tokyo", name="leap")
    def leap(tick):
        print("ran", tick.utcoffset(), flush=True)
"""

FREQUENT = """
    import os, pathlib, time
    from unibus import Bus

    bus = Bus()

    def note(what, tick):
        with open("log", "a") as log:
            log.write(f"{what} {tick.timestamp()} {os.getpid()}\\n")

    @bus.every(0.25, name="job", lease=3)
    def job(tick):
        note("start", tick)
        time.sleep(0.05)
        if pathlib.Path("hang").exists():
            pathlib.Path("hang").rename(f"hanging-{os.getpid()}")
            time.sleep(600)
        note("end", tick)
"""

FATAL = """
    import os, pathlib
    from unibus import Bus

    bus = Bus()

    @bus.every("0 0 1 1 *", name="job", lease=1, max_crashes=1)
    def job(tick):
        if not tick.microsecond and not tick.second:
            os._exit(9)
        pathlib.Path("triggered").touch()
"""


def test_a_declared_schedule_runs_without_provisioning_and_can_be_listed_and_triggered(
    unibus, write, spawn, monkeypatch
):
    write("app.py", NIGHTLY)
    assert "every.leap" in {
        r["topic"] for r in unibus("declare", "app", "--plan", "--json").records
    }
    assert json.loads(unibus("asyncapi", "app").out)["channels"] == {}
    assert unibus("declare", "app").status == 0
    assert unibus("trigger", "leap").out == "Triggered leap. It has no worker.\n"
    monkeypatch.setenv("UNIBUS_PROVISION", "false")
    worker = spawn("run", "app", "--group", "leap")
    worker.says("Running on")
    assert unibus("trigger", "leap").out == "Triggered leap.\n"
    worker.says("ran 9:00:00", times=2)
    (record,) = unibus("ls", "--json").records
    coming = datetime.fromisoformat(record["schedule"]["next"])
    assert (f"{coming:%m-%d %H:%M%z}", record["schedule"]["last"]) == ("02-29 02:30+0900", None)
    assert f"leap 30 2 29 2 * Asia/Tokyo - {coming}" in " ".join(unibus("ls").out.split())
    assert 'Did you mean "leap"?' in unibus("trigger", "laep").error
    assert worker.stop() == 0
    assert unibus("ls", "--json").records[0]["schedule"]["next"] is None
    assert unibus("delete", "every.leap", "--yes").status == 0
    assert unibus("ls", "--json").records == []


@pytest.mark.slow
@pytest.mark.backends("sqlite", "rabbitmq")
def test_ticks_neither_overlap_nor_repeat_as_workers_come_go_and_are_killed(
    unibus, write, spawn, folder, url, monkeypatch
):
    monkeypatch.setenv("UNIBUS_URL", url)
    write("app.py", FREQUENT)
    write("log", "")

    def lines():
        return [line.split() for line in (folder / "log").read_text().splitlines()]

    def more_ticks():
        before = len(lines())
        until_sync(lambda: len(lines()) >= before + 6)

    workers = [spawn("run", "app") for _ in range(3)]
    for worker in workers:
        worker.says("Running on")
    more_ticks()
    (owner,) = [worker for worker in workers if worker.pid == int(lines()[-1][2])]
    assert owner.stop() == 0
    workers = [worker for worker in (*workers, spawn("run", "app")) if worker is not owner]
    workers[-1].says("Running on")
    more_ticks()
    write("hang", "")
    (hanging,) = until_sync(lambda: list(folder.glob("hanging-*")))
    (victim,) = [worker for worker in workers if hanging.name == f"hanging-{worker.pid}"]
    cut_short = len(lines()) - 1
    victim.kill()
    more_ticks()
    assert [worker.stop() for worker in workers if worker is not victim] == [0, 0]

    log = lines()
    assert log.pop(cut_short)[::2] == ["start", str(victim.pid)]
    assert log[1::2] == [["end", *line[1:]] for line in log[::2]]
    assert all(float(a[1]) < float(b[1]) for a, b in itertools.pairwise(log[::2]))
    (record,) = unibus("ls", "every.job", "--json").records
    assert datetime.fromisoformat(record["schedule"]["last"]).timestamp() == float(log[-1][1])
    assert unibus("delete", "every.job", "--yes").status == 0


@pytest.mark.slow
def test_a_tick_that_kills_its_workers_is_a_dead_letter_and_is_not_made_up_for(
    unibus, write, spawn, folder
):
    async def miss_a_tick():
        record = json.dumps({"when": "0 0 1 1 *", "tz": "UTC", "since": 0})
        async with Bus() as bus:
            state = engine_of(bus).runtime().state
            await state.exchange(lambda: {"schedule/every.job/job": record})

    write("app.py", FATAL)
    asyncio.run(miss_a_tick())
    for crashes in itertools.count():
        worker = spawn("run", "app")
        until_sync(lambda: worker.poll() is not None or "dead-lettered" in worker.err)  # noqa: B023
        if worker.poll() is None:
            break
        assert crashes < 6
    until_sync(lambda: unibus("ls", "--json").records[0]["schedule"]["last"])
    assert worker.stop() == 0
    spawn("run", "app").says("Running on")
    assert unibus("trigger", "job").status == 0
    until_sync((folder / "triggered").exists)
    assert unibus("ls", "--json").records[0]["dead"] == 1
