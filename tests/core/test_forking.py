"""Workers that a server forks from C, where Python's fork hooks do not run."""

import asyncio
import subprocess
import sys
import threading
import types

import pytest

from support.waiting import until
from unibus import Bus

SCRIPT = """
import asyncio, ctypes, os, sys
from unibus import Bus

bus = Bus("memory://")

async def main():
    async with bus:
        await bus.publish("t", 1)
    print("published")

if ctypes.PyDLL(None).fork() == 0:
    asyncio.run(main())
else:
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def output(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_bus_made_before_the_fork_opens_and_publishes_after_it():
    assert output(SCRIPT) == "published\n"


# CPython deadlocks in a child of fork(2) if another thread was waiting for the GIL. So a script
# that forks from C has no other thread, or has parked it.
PARKING = """
import ctypes, sys, threading

parked, released = threading.Lock(), threading.Lock()
parked.acquire(), released.acquire()
sys.setswitchinterval(1000)  # A thread keeps the GIL until it blocks.

def park(*_):
    parked.release()
    released.acquire()

def fork_from_c(others):
    if others:
        parked.acquire()
    assert threading.active_count() == 1 + others, threading.enumerate()
    child = ctypes.PyDLL(None).fork()
    if child:
        released.release()
    return child
"""

SYNC = f"""{PARKING}
import asyncio, os, queue, types
from unibus import Bus, Middleware, RequestTimeout

how, url, namespace = sys.argv[1:]
loops = queue.SimpleQueue()

class Watch(Middleware):
    async def publish(self, topic, message, call_next):
        loops.put(asyncio.get_running_loop())
        return await call_next()

if how == "as uWSGI does":
    master = os.getpid()
    sys.modules["uwsgi"] = types.SimpleNamespace(
        worker_id=lambda: int(os.getpid() != master), masterpid=lambda: master
    )
bus = Bus(url, namespace=namespace, middleware=[Watch()], publish_timeout=60, connect_timeout=60)
bus.sync.publish("t", "before")
loop = loops.get()
match how:
    case "as uWSGI does":
        child = fork_from_c(others=0)
    case "from C while connected":
        loop.call_soon_threadsafe(park)
        child = fork_from_c(others=1)
    case "during a long call":
        ask = lambda: bus.sync.request("slow", 1, timeout=200)
        threading.Thread(target=ask, daemon=True).start()
        loops.get()
        child = os.fork()
bus.sync.publish("t", "parent" if child else "child")
if child:
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
try:
    bus.sync.request("nobody", 1, timeout=0.1)
except RequestTimeout:
    print("published, and timed out")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "where"),
    [("from C while connected", "memory://"), ("during a long call", "sqlite:///{}/bus.db")],
)
def test_a_child_publishes_keeps_its_deadline_and_exits(how, where, tmp_path):
    assert output(SYNC, how, where.format(tmp_path), "shop") == "published, and timed out\n"


@pytest.mark.slow
@pytest.mark.backends("sqlite", "rabbitmq", "kafka", "nats", "sqs", "postgres")
async def test_no_thread_outlives_a_call_in_the_master_of_uwsgi(url, namespace):
    bus, got = Bus(url, namespace=namespace), []
    bus.subscribe("t", group="g")(got.append)
    bus.subscribe("nobody", group="g")(lambda _: None)
    async with bus.running():
        try:
            printed = await asyncio.to_thread(output, SYNC, "as uWSGI does", url, namespace)
            assert printed == "published, and timed out\n"
            await until(lambda: sorted(got) == ["before", "child", "parent"])
        finally:
            for topic in ("t", "nobody"):
                await bus.delete_topic(topic)


@pytest.mark.parametrize(
    ("worker", "master", "stays"),
    [(0, 0, False), (2, 0, True), (0, 1 << 30, True)],
    ids=["first process", "worker", "mule"],
)
def test_only_a_process_that_uwsgi_forks_from_disconnects(worker, master, stays, bus, monkeypatch):
    uwsgi = types.SimpleNamespace(worker_id=lambda: worker, masterpid=lambda: master)
    monkeypatch.setitem(sys.modules, "uwsgi", uwsgi)
    earlier = set(threading.enumerate())
    bus.sync.publish("t", 1)
    left = set(threading.enumerate()) - earlier
    bus.sync.close()
    assert bool(left) == stays


SLOW_DISK = """
import time
from unibus.driver import SqliteFile

disconnect = SqliteFile._disconnect
SqliteFile._disconnect = lambda *given: (time.sleep(1.5), disconnect(*given))
"""


@pytest.mark.slow
def test_the_master_of_uwsgi_waits_for_a_file_that_is_slow_to_close(tmp_path):
    printed = output(SLOW_DISK + SYNC, "as uWSGI does", f"sqlite:///{tmp_path}/bus.db", "shop")
    assert printed == "published, and timed out\n"


INHERITED = f"""{PARKING}
import asyncio, os
from unibus import Bus, ConfigError
from unibus.driver import SqliteFile, SqliteSchema, Url

file = SqliteFile(Url.parse(sys.argv[1]), SqliteSchema("test", 1, []))
loop = asyncio.new_event_loop()
loop.run_until_complete(file.open())
job = loop.create_task(file.read(park))
loop.run_until_complete(asyncio.sleep(0))
if child := fork_from_c(others=1):
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
for url in sys.argv[1:]:
    try:
        print(Bus(url).sync.publish("t", 1, id="published"), flush=True)
    except ConfigError as error:
        print(error, flush=True)
os._exit(0)
"""


def test_a_child_refuses_only_the_sqlite_file_that_it_inherited_open(tmp_path):
    urls = (f"sqlite:///{tmp_path}/{name}.db" for name in ("open", "other"))
    inherited, other = output(INHERITED, *urls).splitlines()
    assert "open.db was open when this process was forked from C" in inherited
    assert other == "published"
