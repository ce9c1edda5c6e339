"""`unibus delete`: remove a group or a topic."""

from __future__ import annotations

from unibus._admin import topics
from unibus._util.validators import checked_name
from unibus.cli.application import operator_bus
from unibus.cli.options import AnyGroup, FromApp, Namespace, TopicName, Url, Yes
from unibus.cli.output import cell, confirm, out, require_terminal
from unibus.cli.signals import run_open


def delete(
    topic: TopicName,
    group: AnyGroup = None,
    yes: Yes = False,
    app: FromApp = None,
    url: Url = None,
    namespace: Namespace = None,
) -> None:
    """Remove a group, or a topic with all of its groups. Stop their workers first."""
    checked_name(topic, "topic")
    bus = operator_bus(app, url, namespace)
    what = f"the topic {topic}" if group is None else f"the group {topic}/{group}"
    if not yes:
        require_terminal("Deleting")
        stats = run_open(bus, lambda: topics.contents(bus, topic, group))
        contents = "all of its groups, messages and dead letters"
        if stats is not None:
            ready, dead = cell(stats.ready), cell(stats.dead)
            contents = f"its messages ({ready} ready) and dead letters ({dead})"
        confirm(f"Delete {what} on {bus.url}, namespace {bus.namespace}, with {contents}?")
    run_open(bus, lambda: topics.delete(bus, topic, group))
    out(f"Deleted {what}.")
