"""`unibus ls`: what is in a namespace, without the application's code."""

from __future__ import annotations

from unibus import Stats
from unibus._admin.groups import GroupStatus, overview
from unibus._admin.stats import Count
from unibus._util.validators import checked_name
from unibus.cli.application import operator_bus
from unibus.cli.options import AnyTopic, FromApp, Json, Namespace, Url
from unibus.cli.output import emit, err, out, table
from unibus.cli.signals import run_open


def ls(
    topic: AnyTopic = None,
    app: FromApp = None,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List topics and groups, with their counts and live workers."""
    bus = operator_bus(app, url, namespace)
    chosen = None if topic is None else checked_name(topic, "topic")
    found = run_open(bus, lambda: overview(bus, chosen))
    rows: list[list[object]] = []
    for name, groups in found.items():
        if as_json:
            for record in map(_record, groups) if groups else [{"topic": name, "group": None}]:
                emit(record)
        rows += map(_row, groups) if groups else [[name, *[None] * 6, "no groups"]]
    if as_json:
        return
    if not rows:
        out(f"Found no groups in the namespace {bus.namespace} on {bus.url}.")
        return
    table(("TOPIC", "GROUP", "READY", "IN FLIGHT", "DELAYED", "DEAD", "WORKERS", "STATE"), rows)
    for status in (status for groups in found.values() for status in groups):
        label = f"{status.info.topic}/{status.info.group}"
        if not isinstance(status.count, Count):
            err(f"Cannot count {label}. {status.count}")
        texts = {
            text: None
            for worker in status.info.workers or ()
            for text in (*worker.health.reasons.values(), *worker.health.warnings.values())
        }
        for text in texts:
            err(f"{label}: {text}")


def _stats(status: GroupStatus) -> Stats:
    return status.count.stats if isinstance(status.count, Count) else Stats()


def _row(status: GroupStatus) -> list[object]:
    info = status.info
    marks = {
        "paused": info.paused,
        "backlog and no worker": status.unattended,
        "unhealthy": any(not worker.health.ok for worker in info.workers or ()),
    }
    workers = None if info.workers is None else len(info.workers)
    state = ", ".join(mark for mark, applies in marks.items() if applies)
    return [info.topic, info.group, *_stats(status).counts().values(), workers, state]


def _record(status: GroupStatus) -> dict[str, object]:
    info = status.info
    workers = [
        {"id": w.id, "host": w.host, "pid": w.pid, "version": w.version, **vars(w.health)}
        for w in info.workers or ()
    ]
    return {
        "topic": info.topic,
        "group": info.group,
        **_stats(status).counts(),
        "paused": info.paused,
        "unattended": status.unattended,
        "workers": None if info.workers is None else workers,
        "error": None if isinstance(status.count, Count) else str(status.count),
    }
