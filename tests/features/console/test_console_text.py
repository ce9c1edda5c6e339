"""Searches, causes, ages and line ends, which need no broker."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from unibus._admin.causes import Causes
from unibus._admin.matching import mentions, patterns, searchable
from unibus.console import bodies, charts, rendering


@pytest.mark.parametrize(
    ("word", "text", "found"),
    [
        ("404", "answered 404.", True),
        ("404", "order-404", True),
        ("404", "14045 cents", False),
        ("404", "9c404e17", False),
        ("4041", "1b4e28ba-4041-11d2-883f-0016d3cca427", False),
        ("dead", "00dead1734", False),
        ("1b4e28", "1b4e28ba-4041-11d2-883f-0016d3cca427", False),
        ("1B4E28BA-40", "1b4e28ba-4041-11d2-883f-0016d3cca427", True),
        ("order-1", "order-17", False),
        ("expir", "Expired", True),
        ("error", "Base64Error", True),
        ("2026-03-01", "2026-03-01T09:30:00Z", True),
        ("müller", r'"M\u00fcller"', True),
        (r"M\u00fcller", "Müller", True),
        ("müller", r'"M\\u00fcller"', False),
    ],
)
def test_a_number_or_an_id_matches_whole_or_by_a_long_prefix(word, text, found):
    assert any(each in searchable([text]) for each in patterns(word)) is found
    assert mentions(text, word) is found


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        (["answered 503", "answered 404"], ["answered 404", "answered 503"]),
        (["exit code 1", "exit code 137"], ["exit code 1", "exit code 137"]),
        (["no order 404", "no order 503", "no order 17"], ["no order *"]),
        (["503 for 404", "503 for 9", "404 for 7"], ["503 for *", "404 for 7"]),
    ],
)
def test_codes_keep_causes_apart_and_ids_do_not(errors, expected):
    causes, now = Causes(), datetime.now(UTC)
    for error in errors:
        causes.add(SimpleNamespace(error=f"E: {error}", failed_at=now, id="a"))
    assert [cause.text for cause in causes.commonest_first()] == [f"E: {e}" for e in expected]


def test_an_age_has_two_units_and_an_axis_ends_on_a_round_one():
    ages = {0: "0 s", 179: "2 min 59 s", 71 * 3600: "2 d 23 h", 3601: "1 h"}
    assert {age: rendering._duration(age) for age in ages} == ages
    assert charts.chart([(0, 0), (1, 71 * 3600)], is_age=True).top == 3 * 86_400


def test_an_edit_keeps_the_line_ends_of_its_body():
    assert bodies.edited(b"one\r\ntwo", "one\r\n2") == b"one\r\n2"
    assert bodies.edited(b"one\ntwo", "one\r\n2") == b"one\n2"
    assert bodies.editable(b"one\r\ntwo\n")[1]
    assert bodies.editable("ü".encode()[:1])[1]
