"""examples/shop: its own tests, and its programs as real processes."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import uuid
from datetime import timedelta
from pathlib import Path

import httpx2
import pytest

from support.waiting import until
from unibus import Bus
from unibus._admin.groups import run_now
from unibus._codec.cipher import new_key

KEY = new_key()
SHOP = Path(__file__).parents[2] / "examples" / "shop"


@pytest.mark.slow
def test_its_own_tests_pass(tmp_path):
    command = [sys.executable, "-m", "pytest", "-pno:cacheprovider", f"--basetemp={tmp_path}"]
    result = subprocess.run(command, cwd=SHOP, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.fixture
async def bus(url, namespace):
    async with Bus(url, namespace=namespace, encryption_keys=[KEY]) as bus:
        yield bus
        for topic in ("orders", "deadlines", "members", "reminders", "reindex", "every.report"):
            await bus.delete_topic(topic)


@pytest.fixture
def programs(bus, url, tmp_path):
    """The service's and the provider's addresses, and the two workers."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        service, provider = (f"http://127.0.0.1:{s.getsockname()[1]}" for s in sockets)
        log = stack.enter_context((tmp_path / "log").open("a"))
        stack.callback(lambda: print((tmp_path / "log").read_text()))
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(SHOP), os.environ.get("PYTHONPATH")])),
            "UNIBUS_URL": url,
            "UNIBUS_NAMESPACE": bus.namespace,
            "UNIBUS_STORE": f"sqlite:///{tmp_path}/store.db",
            "UNIBUS_ENCRYPTION_KEYS": KEY,
            "PROVIDER_URL": provider,
            "NO_PROXY": "127.0.0.1",
        }

        def start(command):
            process = subprocess.Popen(
                [sys.executable, "-m", *command.split()],
                cwd=tmp_path,
                env=environment,
                stdout=log,
                stderr=log,
                pass_fds=[s.fileno() for s in sockets],
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        assert start("shop.database").wait() == 0
        for module, listening in zip(("shop.service", "mock_provider"), sockets, strict=True):
            start(f"uvicorn --factory {module}:create_app --fd {listening.fileno()}")
        yield service, provider, [start("unibus run shop.worker:create_bus") for _ in range(2)]


@pytest.mark.slow
@pytest.mark.backends("sqlite", "rabbitmq", "kafka", "nats", "sqs", "postgres")
async def test_it_runs_as_a_service_and_two_workers(programs, bus, tmp_path):
    service, provider, workers = programs
    paid, declined, lost = (str(uuid.uuid4()) for _ in range(3))

    def printed(text):
        return (tmp_path / "log").read_text().count(text)

    async with httpx2.AsyncClient(timeout=90, trust_env=False) as client:

        async def sees(address, expected):
            async def there():
                return (await client.get(address)).json() == expected

            await until(there, f"{address} to give {expected}")

        async def order(order_id, card_token):
            basket = {"cents": 500, "card_token": card_token}
            (await client.put(f"{service}/orders/{order_id}", json=basket)).raise_for_status()

        await order(paid, "good")
        await order(declined, "declined")
        await sees(f"{provider}/payments", {paid: 500, declined: 0})
        await sees(f"{service}/orders/{paid}", {"status": "paid"})
        await until(lambda: printed("Running on") == 2)

        for days in (9, 1):
            ends = bus.now() + timedelta(days=days)
            member = {"id": "ann", "email": "ann@example.com", "trial_ends": ends.isoformat()}
            await bus.publish("members", member, key="ann")

        # Last, since its retries may hold up a partition.
        await order(lost, "no-answer")
        await sees(f"{provider}/payments", {paid: 500, declined: 0, lost: 500})
        # A real timer is a quarter of an hour, or a night, away.
        for order_id in (paid, lost):
            await bus.publish("deadlines", {"order_id": order_id}, delay=0.2)
        await run_now(bus, "report")
        await sees(f"{provider}/payments", {paid: 500, declined: 0, lost: 0})
        await sees(f"{service}/orders/{lost}", {"status": "cancelled"})

        async def reported():
            reports = (await client.get(f"{service}/reports")).json()
            return sum(reports.values()) == 500

        await until(reported)
    await until(lambda: printed(f"{paid} is paid") and printed(f"{lost} is cancelled (timed out)"))
    await until(lambda: printed("member ann ends tomorrow") and printed("ann is indexed"))
    for worker in workers:
        worker.terminate()
    assert [await asyncio.to_thread(worker.wait, 60) for worker in workers] == [0, 0]
