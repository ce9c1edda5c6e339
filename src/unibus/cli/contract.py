"""`unibus contract`: run the contract suite against a broker, or against containers."""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Annotated, Any
from unittest import mock

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from unibus import BrokerError, Bus
from unibus._util.text import counted
from unibus.cli.application import INTERRUPTED, run_async
from unibus.cli.options import Json, Url, flag, joined, option
from unibus.cli.output import CommandError, emit, err, out, table
from unibus.settings import load_settings
from unibus.testing.containers import IMAGES, ContainerError, NoEngine, start
from unibus.testing.containers.images import choose_image
from unibus.testing.contract import PROMISES, Result, Verdict, cases, verify
from unibus.testing.contract.harness import NAMESPACE, PATIENCE
from unibus.testing.contract.runner import JOBS


@dataclass
class Options:
    namespace: str = option("NAME", "What the throwaway namespaces' names begin with.", NAMESPACE)
    promise: list[int] | None = option("--promise -p N", "Check only this promise. Repeatable.")
    jobs: int = option("N", "How many cases run at once.", JOBS)
    patience: float = option("SECONDS", "How long a case waits for any one thing.", PATIENCE)
    as_json: Json = False


def contract(
    options: Options,
    target: Annotated[
        str | None, typer.Argument(metavar="[URL]", help="The broker, if not the configured one.")
    ] = None,
    url: Url = None,
    container: list[str] | None = option(
        "BROKER", "Start rabbitmq, kafka, nats, sqs, postgres or all in a container to check."
    ),
    image: str | None = option("NAME", "Use this image for the one container."),
    keep: bool = flag("--keep", "Leave the containers running."),
) -> None:
    """Check each promise on a broker, in namespaces that are deleted afterwards."""
    if container:
        if target or url:
            raise CommandError("Give a URL or --container, not both.")
        raise typer.Exit(0 if check_containers(options, container, image, keep) else 1)
    if image or keep:
        raise CommandError("--image and --keep need --container.")
    if target and url:
        raise CommandError("Give the URL once: as an argument or with --url.")
    chosen = load_settings({"url": target or joined(url), "require_url": False}).url
    if chosen is None:
        raise CommandError("Name the broker to check, as in: unibus contract amqp://localhost")
    if not check(options, chosen, {}):
        raise typer.Exit(1)


def check(options: Options, url: str, about: Mapping[str, object]) -> bool:
    """Run the suite on one URL, print the verdicts, and return whether none failed."""
    namespace, promises, jobs, patience, as_json = astuple(options)
    bus, console = Bus(url), Console(stderr=True)
    total = sum(case.promise in (promises or PROMISES) for case in cases(bus.capabilities))
    columns = "Running cases", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=True)
    bar, failures = progress.add_task("", total=total), []

    def advance(result: Result) -> None:
        progress.advance(bar)
        if result.error is not None:
            failures.append(result)

    async def run() -> list[Verdict]:
        how: dict[str, Any] = {"namespace": namespace, "jobs": jobs, "patience": patience}
        suite = asyncio.create_task(
            verify(url, promises=promises or None, on_result=advance, **how)
        )
        try:
            return await asyncio.shield(suite)
        except asyncio.CancelledError:
            err("Cleaning up. A second interruption may leave topics behind.")
            suite.cancel()
            await asyncio.gather(suite, return_exceptions=True)
            for result in failures:
                err(_failure(result))
            raise

    with _quiet(), progress if console.is_terminal else contextlib.nullcontext():
        verdicts = run_async(run())
    if as_json:
        for verdict in verdicts:
            emit({"backend": bus.backend, **about} | _fields(verdict))
    else:
        table(("", "PROMISE", "STATUS", "PASSED"), map(_row, verdicts))
        for result in (r for verdict in verdicts for r in verdict.results if r.unsupported):
            what = "Skipped" if result.case.skipped else "Raised Unsupported, as it should"
            out(f"\n{result.case.id}\n  {what}. {result.unsupported}")
            total -= bool(result.case.skipped)
        for result in sorted(failures, key=lambda result: result.case.id):
            out(_failure(result))
        out(f"\n{total - len(failures)} of {counted(total, 'case')} passed on {bus.url}")
    return not failures


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The cases make handlers fail on purpose, and the log of that would bury the verdicts."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)


def _row(verdict: Verdict) -> tuple[object, ...]:
    count = sum(not result.case.skipped for result in verdict.results)
    passed = f"{count - len(verdict.failures)} of {count}" if count else None
    return verdict.promise, verdict.title, verdict.status, passed


def _fields(verdict: Verdict) -> dict[str, object]:
    found = [
        {"id": each.case.id, "seconds": round(each.seconds, 2), "error": each.error}
        | {"unsupported": each.unsupported, "skipped": bool(each.case.skipped)}
        for each in verdict.results
    ]
    fields = {name: getattr(verdict, name) for name in ("promise", "title", "status")}
    return fields | {"cases": found}


def _failure(result: Result) -> str:
    return "\n  ".join([f"\n{result.case.id}", *(result.error or "").split("\n")])


def check_containers(options: Options, asked: Sequence[str], image: str | None, keep: bool) -> bool:
    """Check each broker one by one, also after one has failed, and return whether none did."""
    names = [name for word in asked for name in (IMAGES if word == "all" else [word])]
    images = {name: choose_image(name, image) for name in names}
    if image and len(images) > 1:
        raise CommandError("--image is for one container. For more, set UNIBUS_TEST_<NAME>_IMAGE.")
    failed = []
    with _interruptible():
        for name, chosen in images.items():
            try:
                held = _check(options, name, chosen, keep)
            except NoEngine:
                raise
            except (ContainerError, BrokerError) as error:
                err(f"Error: {error}")
                held = False
            if not held:
                failed.append(name)
    if failed and len(images) > 1:
        err(f"Failed: {', '.join(failed)}")
    return not failed


def _check(options: Options, name: str, image: str, keep: bool) -> bool:
    with (
        start(name, image=image, keep=keep, on_progress=err) as broker,
        _aws_identity(broker.environment),
    ):
        about = {"image": broker.image, "caveat": broker.caveat}
        if keep:
            about |= {"container": broker.name, "url": broker.url}
            err(f"{broker.name} stays at {broker.url} until: docker rm -fv {broker.name}")
        held = check(options, broker.url, about)
        if not options.as_json:
            out(f"Image: {broker.image}" + (f", {broker.caveat}\n" if broker.caveat else "\n"))
        return held


@contextlib.contextmanager
def _aws_identity(variables: Mapping[str, str]) -> Iterator[None]:
    """Keep the user's own AWS credentials, profiles and endpoints out of a run on the emulator."""
    if not variables:
        yield
        return
    others = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    files = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
    with mock.patch.dict(os.environ, {**others, **variables, **files}, clear=True):
        yield


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """Make the signals that would end the process at once unwind it, as Ctrl-C does."""
    handlers: dict[str, Callable[..., object]] = {
        "SIGTERM": signal.default_int_handler,
        # The suite has its own handler of SIGTERM, which lets its cases end in order.
        "SIGHUP": lambda *_: signal.raise_signal(signal.SIGTERM),
    }
    with contextlib.ExitStack() as stack:
        for number in signal.Signals:
            # A signal that is ignored, as under nohup, stays so.
            if number.name in handlers and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, handlers[number.name])
                stack.callback(signal.signal, number, signal.SIG_DFL)
        try:
            yield
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None
