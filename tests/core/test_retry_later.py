"""The times that `RetryLater` takes, as people write them."""

from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from unibus import ConfigError, Message, Retry, RetryLater
from unibus.testing import BusTest


@pytest.mark.parametrize(
    "past",
    [-0.2, timedelta(seconds=-1), datetime(2020, 1, 1, tzinfo=UTC), "Sun Nov  6 08:49:37 1994"],
)
def test_a_time_that_has_passed_is_no_wait(past):
    assert RetryLater(past).after == 0


@pytest.mark.parametrize("naive", [datetime(2040, 1, 1), "2040-01-01 10:00"])
def test_a_time_without_a_zone_is_not_guessed_at(naive):
    with pytest.raises(ConfigError, match="time zone"):
        RetryLater(naive)


@pytest.mark.parametrize(
    "spell", [lambda at: at, datetime.isoformat, lambda at: format_datetime(at, usegmt=True)]
)
async def test_retry_later_waits_until_a_time_and_spends_no_attempt(bus, spell):
    runs = []

    @bus.subscribe("t", group="g", retry=Retry(1))
    async def handler(message: Message):
        runs.append(test.now())
        if len(runs) == 1:
            raise RetryLater(spell(due))

    async with BusTest(bus) as test:
        await test.advance("1d")
        due = test.now().replace(microsecond=0) + timedelta(hours=1)
        await bus.publish("t", 1)
        await test.idle()
    assert due <= runs[1] < due + timedelta(minutes=10)
