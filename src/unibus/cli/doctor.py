"""`unibus doctor`: check the settings, the connection, the rights and a round trip."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

from unibus import Bus, Message, Retry, Topic, TopicMismatch, UnibusError, Unsupported
from unibus._admin import operations
from unibus._admin.application import Application
from unibus._admin.groups import count, group_names
from unibus._codec import wire
from unibus._util.logs import log
from unibus._util.validators import seconds
from unibus.cli import output
from unibus.cli.application import Target, run_async
from unibus.cli.options import Json, option
from unibus.driver import GroupSpec, Hints, TopicSpec
from unibus.errors import AccessDenied, Busy, ConfigError, Disconnected, NotFound, Reject

_GROUP = "doctor"

Status = Literal["ok", "warning", "skipped", "failed"]


def doctor(
    target: Target,
    timeout: str = option("TIME", "How long any one check may take.", "60s"),
    as_json: Json = False,
) -> None:
    """Check the connection, the rights and a round trip, and say how to mend what fails."""
    report = _Report(seconds(timeout, "--timeout"), as_json)
    try:
        bus = target.application.bare_bus()
        operations(target.application.bus).check_support()
        operations(bus).check_url()
    except UnibusError as error:
        report.fail("settings", error)
    else:
        report.hints = operations(bus).hints
        report.add("settings", "ok", f"{bus.backend} at {bus.url}, namespace {bus.namespace}")
        run_async(_examine(bus, target.application, report))
    if report.failed:
        raise output.CommandError(f"Failed: {', '.join(report.failed)}.")


@dataclass
class _Report:
    """Runs checks, each within `timeout`, and prints their results."""

    timeout: float
    as_json: bool
    hints: Hints = field(default_factory=Hints)
    failed: list[str] = field(default_factory=list)

    def add(self, check: str, status: Status, detail: str, fix: str | None = None) -> None:
        record = {"check": check, "status": status, "detail": detail, "fix": fix}
        text = f"{status:<8} {check:<13} {' '.join(detail.splitlines())}"
        output.report(self.as_json, record, text)
        if fix and not self.as_json:
            output.out(f"{'':<8} {'to mend:':<13} {fix}")

    def fail(self, check: str, error: UnibusError, fix: str | None = None) -> None:
        self.failed.append(check)
        self.add(check, "failed", str(error), fix or remedy(check, error, self.hints))

    def add_health_warnings(self, bus: Bus) -> None:
        for subject, text in operations(bus).warnings().items():
            self.add("health", "warning", f"{subject}: {text}")

    async def check(
        self, name: str, action: Callable[[], Awaitable[str]], fix: str | None = None
    ) -> bool:
        began = time.monotonic()
        try:
            async with asyncio.timeout(self.timeout):
                detail = await action()
        except TimeoutError:
            self.fail(name, UnibusError(f"Not done within {self.timeout:g} s."), fix)
        except UnibusError as error:
            self.fail(name, error, fix)
        except _NotAllowed as reason:
            self.add(name, "skipped", str(reason))
        else:
            self.add(name, "ok", f"{detail} ({(time.monotonic() - began) * 1000:,.0f} ms)")
            return True
        return False


async def _examine(bus: Bus, application: Application, report: _Report) -> None:
    lacks: dict[str, str] = {}
    async with contextlib.AsyncExitStack() as stack:

        async def connect() -> str:
            await stack.enter_async_context(bus)
            lacks.update(await operations(bus).check_connection())
            # Of several brokers, one that answers is enough for the check above.
            if reasons := (await bus.health()).reasons:
                raise Disconnected(" ".join(reasons.values()))
            return "the broker answers"

        if not await report.check("connection", connect):
            return
        for flag, reason in lacks.items():
            report.add("server", "warning", f"It lacks {flag.replace('_', ' ')}. {reason}")
        await _inspect(bus, application, report)
        if operations(bus).settings.provision:
            await _RoundTrip(bus).run(report)
        else:
            report.add_health_warnings(bus)
            hint = " Add --app to check an application's topics and groups."
            hint = "" if application.name else hint
            report.add("round trip", "skipped", f"Provisioning is off, and it needs a topic.{hint}")


async def _inspect(bus: Bus, application: Application, report: _Report) -> None:
    """Check what the application needs, reading only."""
    engine, subscriptions = operations(bus), application.bus.subscriptions
    provision = engine.settings.provision
    existing: list[TopicSpec | GroupSpec] = []

    async def look(name: str, group: str | None) -> str:
        label = name if group is None else f"{name}/{group}"
        try:
            found = await engine.topic(name)
            if group is not None:
                await bus.stats(name, group)
                specs = engine.group_specs(found, subscriptions)
                existing.extend([found, *(spec for spec in specs if spec.name == group)])
                return f"{label} exists"
            existing.append(found)
            engine.compare(application.topics[name], found)
        except NotFound as error:
            if not provision:
                raise NotFound(f"{label}: {error}") from None
            return f"{label} will be created at the first start"
        except AccessDenied:
            if provision:
                raise
            raise _NotAllowed(f"This account may not look at {label}.") from None
        return f"{label} agrees with the broker"

    for target in (*((name, None) for name in application.topics), *application.groups):
        kind = "topic" if target[1] is None else "group"
        await report.check(kind, functools.partial(look, *target))
    for spec in dict.fromkeys(existing):
        await _advise(bus, spec, report)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(report.timeout):
            for text in await engine.strays(subscriptions):
                report.add("advice", "warning", text)
    with contextlib.suppress(TimeoutError, UnibusError):
        async with asyncio.timeout(report.timeout):
            groups = application.groups or await group_names(bus)
            for (topic, group), found in (await count(bus, groups, groups)).items():
                if held := [repr(each.key[:100]) for each in found.keys if each.entry_id]:
                    more = f" and {len(held) - 5:,} more" * (len(held) > 5)
                    text = f"{topic}/{group}: dead letters hold {', '.join(held[:5])}{more}."
                    fix = f'Redrive or purge them. See "unibus keys ls {topic} {group}".'
                    report.add("held keys", "warning", text, fix)


async def _advise(bus: Bus, target: TopicSpec | GroupSpec, report: _Report) -> None:
    label = f"{target.topic.name}/{target.name}" if isinstance(target, GroupSpec) else target.name
    try:
        advice = await operations(bus).advise(target, report.timeout)
    except UnibusError as error:
        advice = [f"Cannot ask the broker for advice. {error}"]
    for text in advice:
        report.add("advice", "warning", f"{label}: {text}")


class _NotAllowed(Exception):
    """An account that only sends and receives need not be able to look things up."""


class _RoundTrip:
    """Takes one message through everything that can happen to it, in a throwaway topic."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._topic = Topic(f"unibus-doctor-{wire.new_id()[:8]}", partitions=1, groups=[])
        self._body = wire.new_id().encode()
        self._runs: asyncio.Queue[Message[bytes]] = asyncio.Queue()
        self._redriven = False
        self._stack = contextlib.AsyncExitStack()

    async def run(self, report: _Report) -> None:
        steps = {
            "declare": self._declare,
            "publish": self._publish,
            "receive": self._receive,
            "retry": self._retry,
            "dead letters": self._dead_letter,
            "redrive": self._redrive,
            "stats": self._stats,
        }
        self._bus.subscribe(self._topic, group=_GROUP, retry=Retry(2, delay=1))(self._handle)
        # The round trip fails its message on purpose, and the log of that would alarm.
        log.addFilter(_is_no_drill)
        try:
            async with self._stack:
                passed = True
                for name, step in steps.items():
                    if passed:
                        passed = await report.check(name, step)
                    else:
                        report.add(name, "skipped", "It needs the check that failed.")
                report.add_health_warnings(self._bus)
        finally:
            log.removeFilter(_is_no_drill)
            fix = f'With an account that may delete, run "unibus delete {self._topic.name}".'
            await report.check("clean up", self._delete, fix)

    async def _handle(self, message: Message[bytes]) -> None:
        self._runs.put_nowait(message)
        if not self._redriven:
            raise RuntimeError("a drill") if message.attempt == 1 else Reject("a drill")

    async def _next_run(self, attempt: int) -> None:
        while (message := await self._runs.get()).attempt != attempt:
            pass  # A repeated delivery is allowed.
        if message.body != self._body:
            raise UnibusError("The message came back with another body.")

    async def _declare(self) -> str:
        topics = {self._topic.name: self._topic}
        await operations(self._bus).declare(self._bus.subscriptions, topics)
        return f"made {self._topic.name} and a group"

    async def _publish(self) -> str:
        await self._bus.publish(self._topic, self._body)
        return "confirmed"

    async def _receive(self) -> str:
        await self._stack.enter_async_context(self._bus.running())
        await self._next_run(1)
        return "the message arrived intact"

    async def _retry(self) -> str:
        await self._next_run(2)
        return "it came again after a wait of 1 s"

    async def _dead_letter(self) -> str:
        while not await self._bus.dead_letters(self._topic, _GROUP).list(1):
            await asyncio.sleep(0.1)
        return "it was stored and listed"

    async def _redrive(self) -> str:
        self._redriven = True
        while not await self._bus.dead_letters(self._topic, _GROUP).redrive():
            await asyncio.sleep(0.1)
        await self._next_run(1)
        return "it was handled"

    async def _stats(self) -> str:
        await self._bus.stats(self._topic, _GROUP)
        return "the group can be counted"

    async def _delete(self) -> str:
        await self._bus.delete_topic(self._topic)
        return f"deleted {self._topic.name}"


def _is_no_drill(record: logging.LogRecord) -> bool:
    return "a drill" not in record.getMessage()


def remedy(check: str, error: UnibusError, hints: Hints) -> str:
    """What to do about a failed check."""
    # A publish error wraps the broker's own.
    cause = error.__cause__ if isinstance(error.__cause__, UnibusError) else error
    if isinstance(cause, Unsupported):
        return "Drop that option, or use a backend that has it."
    if isinstance(cause, TopicMismatch):
        return "Give the Topic the broker's ordered, partitions and durable, or a new name."
    if check == "settings" or isinstance(cause, ConfigError):
        return (
            "Correct it where it is set: an option, the code, a UNIBUS_* variable or unibus.toml."
        )
    if hints.storage and check not in ("topic", "group"):
        return hints.storage
    if isinstance(cause, AccessDenied):
        if "certificate" in str(cause).lower():
            return "Set tls_ca to the CA of the broker's certificate, and use a host name in it."
        if check == "connection":
            return hints.login
        return (
            f"{hints.rights.rstrip('.')}. For an account that "
            "only sends and receives, set UNIBUS_PROVISION=false."
        )
    if isinstance(cause, Busy):
        return "The broker is declining work. Look for a disk or memory alarm, or a quota."
    if isinstance(cause, Disconnected) or check == "connection":
        general = "Check that the broker runs, and the host, port and TLS in the URL."
        return f"{general} {hints.reach}".strip()
    if isinstance(cause, NotFound):
        return 'Run "unibus declare" with an account that may provision, in this namespace.'
    return "Look in the broker's log for a limit or a missing node. If it is slow, raise --timeout."
