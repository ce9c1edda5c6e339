"""Early messages, named groups and changed settings on the command line."""

APP = """
from unibus import Bus, Topic

orders = Topic("orders", int, {})
bus = Bus()
"""


def test_ls_counts_what_waits_for_a_first_group(unibus):
    assert unibus("publish", "orders", "1").status == 0
    assert unibus("ls", "--json").records == [{"topic": "orders", "group": None, "early": 1}]
    assert "kept for its first group" in unibus("ls").out


def test_the_groups_that_a_topic_names_are_planned_and_declared(unibus, write):
    write("app.py", APP.format('groups=["mail"]'))
    assert "mail" in {row["group"] for row in unibus("declare", "app", "--plan", "--json").records}
    assert unibus("publish", "orders", "1").status == 0
    assert unibus("declare", "app", "--json").records == [{"topic": "orders", "groups": ["mail"]}]
    assert [(r["group"], r["ready"]) for r in unibus("ls", "--json").records] == [("mail", 1)]


def test_doctor_fails_on_a_shorter_retention_until_it_is_applied(unibus, write):
    for retention in ("2h", "1h"):
        write("app.py", APP.format(f"retention={retention!r}"))
        assert unibus("declare", "app").status == 0
    result = unibus("doctor", "--app", "app")
    assert result.status != 0
    assert "7200 s, not 3600 s" in " ".join((result.out + result.err).split())
    assert unibus("declare", "app", "--apply").status == 0
    assert unibus("doctor", "--app", "app").status == 0
