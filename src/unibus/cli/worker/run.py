"""`unibus run`: be a worker."""

import asyncio
import contextlib
import functools
import logging
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from enum import StrEnum
from typing import Annotated

import typer

from unibus import Health
from unibus._admin import operations
from unibus._admin.application import Application
from unibus._api.subscription import Subscription
from unibus._engine.process import run_until_signalled
from unibus.cli.application import find
from unibus.cli.options import App, Namespace, Url, flag, joined, option
from unibus.cli.output import CommandError, err, log_like_a_service
from unibus.cli.worker import json_logs, probes
from unibus.cli.worker.supervisors import Supervised, Supervisor, reload_on_edit

Level = StrEnum("Level", ["debug", "info", "warning", "error"])
Format = StrEnum("Format", ["text", "json"])


def run(
    app: App,
    group: list[str] | None = option("--group -g GROUP", "Run only this group. Repeatable."),
    health_port: int | None = option(
        "PORT", "Serve /livez and /readyz over HTTP.", min=0, max=65535
    ),
    health_host: str = option("HOST", "The address to serve them on.", "0.0.0.0"),
    reload: bool = flag("--reload", "Restart when a Python file under this folder changes."),
    log_level: Level = option(
        "--log-level", "Unless the application sets up logging.", Level.info, case_sensitive=False
    ),
    url: Url = None,
    namespace: Namespace = None,
    parent: Annotated[int | None, typer.Option(hidden=True)] = None,
    workers: int | None = option("N", "Run N processes, and restart any that ends.", min=1),
    log_format: Format = option(
        "--log-format", "json prints one object a line.", Format.text, case_sensitive=False
    ),
    supervisor: Annotated[tuple[int, int] | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run an application's handlers until SIGTERM or SIGINT."""
    as_json = log_format is Format.json
    say = json_logs.say if as_json else err
    health = None if health_port is None else (health_host, health_port)

    def command(**more: object) -> list[str]:
        options = {"log-level": log_level, "log-format": log_format, "url": joined(url)}
        given = {**options, "namespace": namespace, **more}.items()
        flags = [f"--{n.replace('_', '-')}={value}" for n, value in given if value is not None]
        return ["run", app, *flags, *(f"--group={name}" for name in group or ())]

    def set_up_logs(*modules: str) -> None:
        log_like_a_service(log_level.upper(), {"unibus", *(m.partition(".")[0] for m in modules)})
        if as_json:
            json_logs.reformat()

    with json_logs.everything_as_json() if as_json else contextlib.nullcontext():
        if reload and workers:
            raise CommandError("--reload runs one worker. Leave out --reload or --workers.")
        if reload:
            # On Windows a virtual environment's launcher stands between, and is the parent.
            pid = os.getpid() if os.name == "posix" else None
            reload_on_edit(command(health_port=health_port, health_host=health_host, parent=pid))
            return
        if workers:
            if os.name != "posix":
                raise CommandError("--workers needs Linux or macOS. Start each worker by itself.")
            set_up_logs()
            if not asyncio.run(Supervisor(command(), workers, say).run(health)):
                raise typer.Exit(1)
            return

        supervised = None if supervisor is None else Supervised(*supervisor)
        report = functools.partial(json_logs.say, level=logging.ERROR) if as_json else err
        application = find(app, url, namespace, report)
        if not (subscriptions := operations(application.bus).select(group or None)):
            hint = "Does its module import those that subscribe?"
            raise CommandError(f"{app} has no handlers. {hint}")
        handlers = [handler for each in subscriptions for handler in each.handlers]
        set_up_logs(application.name, *(handler.function.__module__ for handler in handlers))
        if supervised is None:
            until = None if parent is None else functools.partial(_orphaned, parent)
            _work(application, group or None, say, health, until)
        else:
            supervised.grace = operations(application.bus).settings.grace
            _work(application, group or None, say, supervised.listener, supervised.until_dismissed)


def _work(
    application: Application,
    groups: list[str] | None,
    say: Callable[[str], None],
    health: tuple[str, int] | socket.socket | None,
    until: Callable[[], Awaitable[None]] | None,
) -> None:
    bus, phase = application.bus, "starting"

    async def check(path: str) -> Health:
        if path == "/livez":
            return Health()  # The broker is left out: restarting a worker mends no outage.
        return await bus.health() if phase == "running" else Health({"worker": f"It is {phase}."})

    @contextlib.asynccontextmanager
    async def running() -> AsyncIterator[None]:
        nonlocal phase
        async with contextlib.AsyncExitStack() as stack:
            if health is not None:
                where = await stack.enter_async_context(probes.serving(check, health))
                if isinstance(health, tuple):
                    say(where)
            await stack.enter_async_context(bus.running(groups))
            phase = "running"
            if say is json_logs.say:
                json_logs.reformat()  # The lifespan may have configured logging.
            say(_summary(application, operations(application.bus).select(groups)))
            try:
                yield
            finally:
                phase = "stopping"

    run_until_signalled(running, until)


async def _orphaned(parent: int) -> None:
    while os.getppid() == parent:
        await asyncio.sleep(1)


def _summary(application: Application, subscriptions: Sequence[Subscription]) -> str:
    bus, topics = application.bus, application.topics
    lines = [f"Running on {bus.backend} at {bus.url}, namespace {bus.namespace}, pid {os.getpid()}"]
    for each in subscriptions:
        topic = topics.get(each.topic_name)
        traits = [f"concurrency {each.concurrency}", f"attempts {each.retry.attempts}"]
        traits += ["ordered"] if topic and topic.ordered else []
        traits += ["dedup"] if each.dedup else []
        lines.append(
            f"  {each.topic_name} -> {each.group or '(temporary)'}: "
            f"{', '.join(handler.name for handler in each.handlers)} ({', '.join(traits)})"
        )
    return "\n".join(lines)
