"""Schedules on the command line, and in real workers that come, go and are killed."""

import itertools
import json
from datetime import datetime

import pytest

from support.waiting import until_sync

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

    @bus.every(0.25, name="job", lease=6)
    def job(tick):
        note("start", tick)
        time.sleep(0.05)
        if pathlib.Path("hang").exists():
            pathlib.Path("hang").rename(f"hanging-{os.getpid()}")
            time.sleep(600)
        note("end", tick)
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
@pytest.mark.backends("sqlite", "rabbitmq", "nats")
def test_ticks_neither_overlap_nor_repeat_as_workers_come_go_and_are_killed(
    unibus, write, spawn, folder, url, monkeypatch
):
    monkeypatch.setenv("UNIBUS_URL", url)
    write("app.py", FREQUENT.replace("lease=6", "lease=6" if "kafka" in url else "lease=3"))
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
