"""Durations and rates, as people write them."""

import pytest

from unibus import ConfigError
from unibus._util.validators import per_second, seconds


@pytest.mark.parametrize(
    ("text", "length"),
    [("5min", 300), ("2 Hours", 7200), ("1h30m", 5400), ("1m 30 sec", 90), ("1w", 604_800)],
)
def test_a_duration_may_be_spelled_out(text, length):
    assert seconds(text, "It") == length


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("100000/d", 100_000 / 86_400),
        ("100/min", 100 / 60),
        ("5/10m", 5 / 600),
        ("10 per second", 10),
        ("3 / 0.5 s", 6),
    ],
)
def test_a_rate_may_be_for_any_length_of_time(text, rate):
    assert per_second(text, "It") == rate


@pytest.mark.parametrize(
    "text", ["1h30", "1 2", "1 month", "5/", "5/10", "5/0s", "5/mo", "1,000/h"]
)
@pytest.mark.parametrize("read", [seconds, per_second])
def test_what_could_mean_several_things_is_refused(read, text):
    with pytest.raises(ConfigError):
        read(text, "It")
