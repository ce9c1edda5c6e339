"""The whole shop in one process, in virtual time."""

import asyncio
import uuid
from datetime import timedelta

import pytest
from fastapi.testclient import TestClient
from httpx2 import ASGITransport, AsyncClient
from sqlalchemy.ext.asyncio import AsyncSession

import mock_provider
from shop import database
from shop.events import Member, OrderCancelled, OrderPaid, OrderPlaced, members, orders, reminders
from shop.payments.client import provider_client
from shop.service import create_app
from shop.worker import create_bus


@pytest.fixture
def provider():
    return TestClient(mock_provider.create_app())


@pytest.fixture
def bus(provider, tmp_path, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", f"sqlite+aiosqlite:///{tmp_path}/shop.db?timeout=30")
    asyncio.run(database.create_tables())

    def mock_client():
        return AsyncClient(transport=ASGITransport(provider.app), base_url="http://provider")

    bus = create_bus()
    bus.dependency_overrides[provider_client] = mock_client
    return bus


@pytest.fixture
def test(bus_test, bus):
    with bus_test(bus) as test:
        yield test
        assert test.dead() == []


@pytest.fixture
def shop(bus, test):
    with TestClient(create_app(bus)) as client:
        yield client


def order(shop, card_token="good", order_id=None):
    order_id = order_id or str(uuid.uuid4())
    response = shop.put(f"/orders/{order_id}", json={"cents": 500, "card_token": card_token})
    assert response.status_code == 202
    return order_id


def status(shop, order_id):
    return shop.get(f"/orders/{order_id}").json()["status"]


def history(test):
    return [type(message.payload) for message in test.published(orders)]


def test_a_paid_order_stays_paid_after_its_deadline(shop, test, provider):
    order_id = order(shop)
    test.idle()
    assert status(shop, order_id) == "paid"
    assert history(test) == [OrderPlaced, OrderPaid]
    assert provider.get("/payments").json() == {order_id: 500}


def test_a_declined_card_cancels_the_order_at_once(shop, test):
    order_id = order(shop, "declined")
    test.advance(0)
    assert status(shop, order_id) == "cancelled"


def test_an_order_that_times_out_is_refunded(shop, test, provider):
    order_id = order(shop, "no-answer")
    test.advance("10m")
    assert status(shop, order_id) == "placed"
    assert provider.get("/payments").json() == {order_id: 500}
    test.advance("15m")
    assert status(shop, order_id) == "cancelled"
    assert history(test) == [OrderPlaced, OrderCancelled]
    assert provider.get("/payments").json() == {order_id: 0}


def test_repeated_requests_and_events_change_nothing(shop, test, bus):
    order_id = order(shop)
    order(shop, order_id=order_id)
    other = shop.put(f"/orders/{order_id}", json={"cents": 1, "card_token": "good"})
    assert other.status_code == 409
    test.advance(0)
    bus.sync.publish(orders, test.published(orders)[0].payload)
    test.advance(0)
    assert history(test) == [OrderPlaced, OrderPaid, OrderPlaced]


def test_a_failure_between_the_charge_and_the_commit_loses_nothing(shop, test, bus, provider):
    async def never_commits(engine: database.Engine):
        async with AsyncSession(engine) as session:
            yield session
            raise ConnectionError("the database has gone")

    bus.dependency_overrides[database.transaction] = never_commits
    order_id = order(shop)
    test.advance(0)
    assert (status(shop, order_id), history(test)) == ("placed", [OrderPlaced])
    del bus.dependency_overrides[database.transaction]
    test.advance("5m")
    assert (status(shop, order_id), history(test)) == ("paid", [OrderPlaced, OrderPaid])
    assert provider.get("/payments").json() == {order_id: 500}


def test_each_night_has_one_report(shop, test):
    order(shop)
    test.idle()
    assert shop.get("/reports").json() == {}
    test.advance("3d")
    latest, *_, first = shop.get("/reports").json().values()
    assert (first, latest) == (500, 0)


def save(bus, id, trial_days):
    ends = trial_days and bus.now() + timedelta(days=trial_days)
    bus.sync.publish(members, Member(id=id, email=f"{id}@example.com", trial_ends=ends))


def test_a_reminder_is_moved_and_cancelled(test, bus, capsys):
    for id, trial_days in [("ann", 3), ("bob", 3), ("ann", 6), ("bob", None)]:
        save(bus, id, trial_days)
    test.advance("4d")
    assert "ends tomorrow" not in capsys.readouterr().out
    test.advance("2d")
    assert capsys.readouterr().out == "The trial of member ann ends tomorrow.\n"
    assert test.published(reminders)[0].payload.email.get_secret_value().endswith("@example.com")


def test_a_run_of_changes_is_indexed_once(test, bus, capsys):
    for _ in range(3):
        save(bus, "ann", None)
    test.idle()
    assert capsys.readouterr().out == "Member ann is indexed.\n"
