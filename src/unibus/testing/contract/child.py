"""The program behind `Process`. It reads its plan from standard input and ends when that closes.

As a worker it does what each message's headers say, in this order:

- `wait`: wait for the parent to open the gate.
- `sleep`: take this many seconds.
- `block`: hold the event loop for this many seconds.
- `die`: end the process as the out-of-memory killer would.
- `fail`: raise, on this many first attempts.
"""

import asyncio
import itertools
import json
import os
import signal
import sys
import threading
import time
from typing import Any

from unibus import Batch, Bus, Dedup, Message, Retry, Topic, UnibusError

GATE = threading.Event()


def emit(*event: object) -> None:
    # One short write, so that it is whole in the pipe even if the process is killed next.
    os.write(1, f"\x01{json.dumps(event)}\n".encode())


def die() -> None:
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


def read_line() -> bytes:
    # Unbuffered: a daemon thread that holds the lock of sys.stdin aborts the interpreter's exit.
    line = b""
    while not line.endswith(b"\n"):
        if not (byte := os.read(0, 1)):
            die()
        line += byte
    return line


def obey_parent() -> None:
    while read_line():
        GATE.set()


def work(bus: Bus, topic: Topic[Any], subscription: dict[str, Any]) -> None:
    numbers = itertools.count()
    if "retry" in subscription:
        subscription["retry"] = Retry(**subscription["retry"])
    if "dedup" in subscription:
        subscription["dedup"] = Dedup(subscription["dedup"])

    async def handle(message: Message[bytes]) -> None:
        number, outcome = next(numbers), "cancelled"
        emit("start", number, time.time(), message.id, message.attempt, message.key)
        try:
            while "wait" in message.headers and not GATE.is_set():
                await asyncio.sleep(0.02)
            await asyncio.sleep(float(message.headers.get("sleep", 0)))
            time.sleep(float(message.headers.get("block", 0)))
            if "die" in message.headers:
                die()
            if message.attempt <= int(message.headers.get("fail", 0)):
                outcome = "failed"
                raise ValueError("boom")
            outcome = "done"
        finally:
            emit("end", number, time.time(), outcome)

    async def handle_batch(batch: Batch[bytes]) -> None:
        await asyncio.gather(*map(handle, batch))

    bus.subscribe(topic, **subscription)(handle_batch if "batch_size" in subscription else handle)
    bus.run()


async def publish_and_die(bus: Bus, topic: Topic[Any]) -> None:
    async with bus:
        ids = await asyncio.gather(*(bus.publish(topic, b"last words") for _ in range(20)))
        emit("report", "accepted", ids)
        die()


async def publish_after_fork(bus: Bus, topic: Topic[Any]) -> None:
    async with bus:
        await bus.publish(topic, b"", id="before")
        if (pid := os.fork()) == 0:
            try:
                signal.alarm(30)
                asyncio.run(bus.publish(topic, b"", id="forked"))
                emit("report", "forked", "accepted")
            except UnibusError:
                emit("report", "forked", "refused")
            except Exception as error:
                emit("report", "forked", repr(error))
            finally:
                os._exit(0)
        await asyncio.to_thread(os.waitpid, pid, 0)
        await bus.publish(topic, b"", id="after")


def main() -> None:
    plan = json.loads(read_line())
    threading.Thread(target=obey_parent, daemon=True).start()
    opened: list[str] = []
    if plan["role"] == "fork":
        connecting = ("socket.connect", "socket.getaddrinfo", "sqlite3.connect")
        sys.addaudithook(lambda event, _: opened.append(event) if event in connecting else None)
    bus: Bus = Bus(plan["url"], **plan["settings"])
    topic: Topic[Any] = Topic(**plan["topic"])
    emit("report", "opened", opened)
    match plan["role"]:
        case "work":
            work(bus, topic, plan["subscription"])
        case "publish":
            asyncio.run(publish_and_die(bus, topic))
        case "fork":
            asyncio.run(publish_after_fork(bus, topic))


if __name__ == "__main__":
    main()
