"""`unibus stats`: count a group's messages, or those of every group."""

from __future__ import annotations

from unibus import Bus, Stats, UnibusError
from unibus._admin.application import Group
from unibus._admin.groups import group_names
from unibus._admin.stats import Count, count, paused
from unibus._util.validators import checked_name
from unibus.cli.application import load
from unibus.cli.options import AnyGroup, AnyTopic, FromApp, Json, Namespace, Url, joined
from unibus.cli.output import CommandError, emit, err, out, span, table
from unibus.cli.signals import run_open


def stats(
    topic: AnyTopic = None,
    group: AnyGroup = None,
    app: FromApp = None,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Count the messages of one group, of a topic's, or of every group."""
    bus, groups = choose(topic, group, app, url, namespace)

    async def sample() -> tuple[list[Count | UnibusError], set[Group]]:
        return await count(bus, groups), await paused(bus)

    results, on_hold = run_open(bus, sample)
    rows = [(name, r) for name, r in zip(groups, results, strict=True) if isinstance(r, Count)]
    if as_json:
        for name, row in rows:
            ages = age_fields(row.stats, row.near_retention)
            record = {"topic": name[0], "group": name[1], **row.stats.counts(), **ages}
            emit(record | {"paused": name in on_hold})
    elif rows:
        head = "TOPIC", "GROUP", "READY", "IN FLIGHT", "DELAYED", "DEAD", "OLDEST"
        table(head, ([*name, *r.stats.counts().values(), oldest(r.stats)] for name, r in rows))
        for name, row in rows:
            if name in on_hold:
                out(f"{'/'.join(name)} is paused.")
            if row.near_retention:
                err(retention_warning(name, row.stats, row.retention))
    for name, result in zip(groups, results, strict=True):
        if isinstance(result, UnibusError):
            others = len(groups) - len(rows) - 1
            more = f" (and {others} more)" if others else ""
            raise CommandError(f"Cannot count {'/'.join(name)}{more}. {result}")


def choose(
    topic: str | None, group: str | None, app: str | None, url: Url, namespace: str | None
) -> tuple[Bus, list[Group]]:
    """The groups that a command line names, and a bus that declares none of them."""
    application = None if app is None else load(app, url, namespace)
    bus = application.bare_bus() if application else Bus(joined(url), namespace=namespace)
    if topic is not None and group is not None:
        groups = [(checked_name(topic, "topic"), checked_name(group, "group"))]
    elif application is None:
        name = None if topic is None else checked_name(topic, "topic")
        groups = run_open(bus, lambda: group_names(bus, name))
    elif not (groups := [each for each in application.groups if topic in (None, each[0])]):
        raise CommandError(f"{app} has no groups{f' on {topic!r}' if topic else ''}.")
    return bus, groups


def age_fields(stats: Stats, near_retention: bool | None) -> dict[str, object]:
    age = None if stats.oldest_age is None else round(stats.oldest_age, 3)
    return {"oldest_age": age, "near_retention": near_retention}


def oldest(stats: Stats) -> str:
    return "-" if stats.oldest_age is None else span(stats.oldest_age)


def retention_warning(name: Group, stats: Stats, retention: float) -> str:
    return (
        f"{'/'.join(name)} is near its retention: a message has waited {oldest(stats)}, and the "
        f"topic keeps messages for {span(retention)}. Add workers, or they will be lost."
    )
