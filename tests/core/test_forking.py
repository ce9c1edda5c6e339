"""Workers that a server forks from C, where Python's fork hooks do not run."""

import subprocess
import sys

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


def test_a_bus_made_before_the_fork_opens_and_publishes_after_it():
    command = [sys.executable, "-c", SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "published\n"), result.stderr
