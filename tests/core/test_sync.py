import asyncio
import concurrent.futures
import subprocess
import sys
import threading

import pytest

from support.waiting import until
from unibus import Bus, InvalidMessage, Middleware, NotOpen, PublishRefused, PublishUnknown
from unibus_memory.transport import MemoryTransport


def test_fifty_first_publishes_from_threads_share_one_connection(bus, monkeypatch):
    opened, barrier = [], threading.Barrier(50)

    async def record(self):
        opened.append(self)

    def publish(number):
        barrier.wait()
        return bus.sync.publish("t", number, id=str(number))

    monkeypatch.setattr(MemoryTransport, "open", record)
    with concurrent.futures.ThreadPoolExecutor(50) as pool:
        assert list(pool.map(publish, range(50))) == list(map(str, range(50)))
    bus.sync.close()
    assert len(opened) == 1
    assert "unibus sync" not in [thread.name for thread in threading.enumerate()]


def test_errors_reach_the_caller_and_a_failed_connect_is_tried_again():
    bus = Bus("nats://127.0.0.1:1", connect_timeout=0.2)
    for _ in range(2):
        with pytest.raises(PublishRefused, match="Cannot connect"):
            bus.sync.publish("t", 1)
    with pytest.raises(InvalidMessage):
        bus.sync.publish_many("t", "not a list")
    bus.sync.close()


def test_a_call_ends_even_if_its_thread_is_blocked(memory_url):
    free = threading.Event()

    class Blocking(Middleware):
        async def publish(self, topic, message, call_next):
            free.wait()
            return await call_next()

    bus = Bus(memory_url, middleware=[Blocking()], publish_timeout=0.2, connect_timeout=0.2)
    try:
        with pytest.raises(PublishUnknown, match="has been blocked"):
            bus.sync.publish("t", 1)
    finally:
        free.set()
        bus.sync.close()


async def test_a_plain_handler_can_publish_and_request(bus):
    got = []
    bus.respond("double")(lambda number: number * 2)
    bus.subscribe("out", group="g")(got.append)

    @bus.subscribe("in", group="g")
    def relay(number: int):
        bus.sync.publish_many("out", iter([bus.sync.request("double", number, reply=int)]))

    async with bus.running():
        await bus.publish("in", 21)
        await until(lambda: got == [42])
    bus.sync.close()


async def test_an_async_publish_from_another_event_loop_says_what_to_use(bus):
    async with bus:
        with pytest.raises(NotOpen, match=r"another event loop.*bus\.sync"):
            await asyncio.to_thread(asyncio.run, bus.publish("t", 1))


SCRIPT = """
import os, sys, threading
from unibus import Bus

bus = Bus(sys.argv[1], namespace=sys.argv[2], publish_timeout=60, connect_timeout=60)
bus.sync.publish("t", "before")
child = os.fork()

def after_the_main_thread():
    threading.main_thread().join()
    bus.sync.publish("t", "thread")

bus.sync.publish_many("t", ["parent" if child else "child"])
if child:
    threading.Thread(target=after_the_main_thread).start()
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.backends("sqlite", "rabbitmq", "kafka", "nats", "sqs", "postgres")
async def test_a_script_publishes_on_both_sides_of_a_fork_and_exits_cleanly(url, namespace):
    bus, got = Bus(url, namespace=namespace), []
    bus.subscribe("t", group="g")(got.append)
    command = [sys.executable, "-c", SCRIPT, url, namespace]
    async with bus.running():
        try:
            result = await asyncio.to_thread(
                subprocess.run, command, capture_output=True, text=True, timeout=120
            )
            assert (result.returncode, result.stderr) == (0, "")
            await until(lambda: sorted(got) == ["before", "child", "parent", "thread"])
        finally:
            await bus.delete_topic("t")
