import signal
import subprocess
import sys

import pytest

WORKER = """
import asyncio, contextlib, sys, threading
from unibus import Bus

bus = Bus("memory://", grace=0.1)

def block(*_):
    print("running", flush=True)
    threading.Event().wait()

async def in_a_thread(_):
    await asyncio.to_thread(block)

async def ignores_cancellation(_):
    print("running", flush=True)
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(3600)

bus.subscribe("t", group="g")(globals()[sys.argv[1]])
bus.sync.publish("t", 1)
bus.run()
"""


@pytest.mark.parametrize("handler", ["block", "in_a_thread", "ignores_cancellation"])
def test_no_stuck_handler_keeps_a_worker_from_exiting(handler):
    with subprocess.Popen(
        [sys.executable, "-c", WORKER, handler], stdout=subprocess.PIPE
    ) as worker:
        try:
            assert worker.stdout.readline() == b"running\n"
            worker.send_signal(signal.SIGTERM)
            assert worker.wait(timeout=60) == 0
        finally:
            worker.kill()
