"""examples/webhooks: its own tests, and its worker on each backend, against a real server."""

import asyncio
import importlib
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
import uvicorn

from support.waiting import until

EXAMPLE = Path(__file__).parents[2] / "examples" / "webhooks"


@pytest.mark.slow
def test_its_own_tests_pass(tmp_path):
    command = [sys.executable, "-m", "pytest", "-pno:cacheprovider", f"--basetemp={tmp_path}"]
    result = subprocess.run(command, cwd=EXAMPLE, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.fixture
async def mock(monkeypatch):
    """A client of the mock endpoints."""
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    app = importlib.import_module("mock_endpoints").create_app()
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        serving = asyncio.create_task(server.serve([listening]))
        address = f"http://127.0.0.1:{listening.getsockname()[1]}"
        async with httpx2.AsyncClient(base_url=address, timeout=60) as client:
            yield client
        server.should_exit = True
        await serving


async def test_each_endpoint_gets_its_events_in_order(mock, url, namespace, monkeypatch):
    monkeypatch.setenv("UNIBUS_URL", url)
    monkeypatch.setenv("UNIBUS_NAMESPACE", namespace)
    bus = importlib.import_module("webhooks.worker").create_bus()
    troubles = {
        "locked": {"status": 401, "times": 1},
        "busy": {"status": 429, "times": 1, "retry_after": "1"},
        "down": {"status": 503, "times": 1000},
    }
    for name, trouble in troubles.items():
        (await mock.put(f"/endpoints/{name}/trouble", json=trouble)).raise_for_status()

    async def receive(*names):
        async def there():
            return (await mock.get("/endpoints")).json() == {name: [1, 2, 3] for name in names}

        await until(there, f"{names} to get their events")

    async with bus.running():
        for event in (1, 2, 3):
            for name in (*troubles, "up"):
                address = str(mock.base_url.join(f"/endpoints/{name}"))
                webhook = {"tenant": name, "url": address, "event": event}
                await bus.publish("webhooks", webhook, key=name)
        await receive("busy", "up")
        await until(bus.dead_letters("webhooks", "delivery").redrive, "a dead letter")
        await receive("busy", "up", "locked")
    async with bus:
        await bus.delete_topic("webhooks")
