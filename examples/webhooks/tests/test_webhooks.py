"""The worker and the mock endpoints in one process, in virtual time."""

import pytest
from fastapi.testclient import TestClient
from httpx2 import ASGITransport, AsyncClient

import mock_endpoints
from webhooks.delivery import http_client
from webhooks.events import Webhook, webhooks
from webhooks.worker import create_bus


@pytest.fixture
def mock():
    return TestClient(mock_endpoints.create_app())


@pytest.fixture
def bus(mock):
    bus = create_bus()
    bus.dependency_overrides[http_client] = lambda: AsyncClient(transport=ASGITransport(mock.app))
    return bus


@pytest.fixture
def test(bus_test, bus):
    with bus_test(bus) as test:
        yield test


def webhook(tenant, endpoint, event):
    return Webhook(tenant=tenant, url=f"http://mock/endpoints/{endpoint}", event=event)


def send(bus, tenant, endpoint, events):
    for event in events:
        bus.sync.publish(webhooks, webhook(tenant, endpoint, event), key=endpoint)


def trouble(mock, endpoint, status, times, retry_after=None):
    answer = {"status": status, "times": times, "retry_after": retry_after}
    mock.put(f"/endpoints/{endpoint}/trouble", json=answer).raise_for_status()


def received(mock):
    return mock.get("/endpoints").json()


@pytest.mark.parametrize("retry_after", [None, "nonsense"])
def test_an_endpoint_that_is_down_gets_its_events_later_and_in_order(bus, test, mock, retry_after):
    trouble(mock, "down", 503, 2, retry_after)
    send(bus, "ann", "down", [1, 2, 3])
    send(bus, "ann", "up", [1, 2])
    test.advance("5m")
    assert received(mock) == {"up": [1, 2]}
    test.advance("10s")
    assert received(mock)["down"] == [1, 2, 3]


def test_retry_after_is_obeyed_and_spends_no_attempt(bus, test, mock):
    trouble(mock, "busy", 429, 20, retry_after="60")
    send(bus, "ann", "busy", [1, 2])
    test.advance("19m")
    assert received(mock) == {}
    test.advance("2m")
    assert received(mock) == {"busy": [1, 2]}


@pytest.mark.asyncio
async def test_a_refusal_holds_its_endpoint_until_it_is_redriven(bus, bus_test, mock):
    trouble(mock, "locked", 401, 1)
    async with bus_test(bus) as test:
        for endpoint, event in [("locked", 1), ("locked", 2), ("open", 1)]:
            await bus.publish(webhooks, webhook("ann", endpoint, event), key=endpoint)
        await test.idle()
        assert [entry.key for entry in await test.dead()] == ["locked"]
        assert received(mock) == {"open": [1]}
        await bus.dead_letters(webhooks, "delivery").redrive()
        await test.idle()
        assert received(mock)["locked"] == [1, 2]


def test_each_tenant_has_a_rate_of_its_own(bus, test, mock):
    send(bus, "ann", "flooded", range(100))
    send(bus, "bob", "quiet", [1])
    test.advance("1s")
    assert received(mock)["quiet"] == [1]
    assert len(received(mock)["flooded"]) < 100
    test.idle()
    assert received(mock)["flooded"] == list(range(100))


def test_a_tenant_that_is_down_is_only_probed(bus, test, mock):
    for number in range(10):
        trouble(mock, f"down{number}", 503, 1000)
        send(bus, "ann", f"down{number}", [1])
    test.advance("2s")
    send(bus, "ann", "new", [1])
    send(bus, "bob", "up", [1])
    test.advance("30s")
    assert received(mock) == {"up": [1]}
    for number in range(10):
        trouble(mock, f"down{number}", 503, 0)
    test.idle()
    assert len(received(mock)) == 12
    assert test.dead() == []
