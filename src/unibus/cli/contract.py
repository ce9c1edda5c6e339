"""`unibus contract`: run the contract suite against a broker."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import signal
from collections.abc import Awaitable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from unibus import Bus

if TYPE_CHECKING:
    from unibus.testing.contract import Result, Verdict

_STYLES = {"held": "green", "failed": "bold red", "unsupported": "yellow"}


def contract(
    url: Annotated[str, typer.Argument(metavar="URL", help="The broker to check.")],
    promise: Annotated[
        list[int] | None,
        typer.Option("--promise", "-p", min=1, max=12, help="Check only this one. Repeatable."),
    ] = None,
    jobs: Annotated[int, typer.Option(min=1, help="How many cases run at once.")] = 4,
    patience: Annotated[
        float, typer.Option(min=1, help="Seconds that a case waits for any one thing.")
    ] = 75,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines.")] = False,
) -> None:
    """Check each promise on a broker, in throwaway namespaces that are deleted afterwards."""
    if not check(url, promises=promise or None, jobs=jobs, patience=patience, as_json=as_json):
        raise typer.Exit(1)


def check(
    url: str, *, promises: list[int] | None, jobs: int, patience: float, as_json: bool
) -> bool:
    """Run the suite on one URL, print the verdicts, and return whether none failed."""
    # Imported late, so that the other commands start without it.
    from unibus.testing.contract import PROMISES, cases, verify

    bus, errors = Bus(url), Console(stderr=True, highlight=False, soft_wrap=True)
    total = sum(case.promise in (promises or PROMISES) for case in cases(bus.capabilities))
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    progress = Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal)
    bar, failures = progress.add_task("", total=total), []

    def advance(result: Result) -> None:
        progress.advance(bar)
        if result.error is not None:
            failures.append(result)

    errors.print(Text(f"Running {total} cases on {bus.url}"))
    suite = verify(url, promises=promises, jobs=jobs, patience=patience, on_result=advance)
    with progress, _quiet():
        outcome = asyncio.run(_until_signalled(suite, errors))
    if isinstance(outcome, int):
        for result in failures:
            errors.print(_failure(result))
        raise typer.Exit(128 + outcome)
    if as_json:
        for verdict in outcome:
            typer.echo(json.dumps({"backend": bus.backend} | _fields(verdict)))
    else:
        _print(outcome)
    return not failures


async def _until_signalled(suite: Awaitable[list[Verdict]], errors: Console) -> list[Verdict] | int:
    """The verdicts, or the number of the signal that ended the run once it had cleaned up."""
    loop, task = asyncio.get_running_loop(), asyncio.ensure_future(suite)
    stopping, received = (signal.SIGINT, signal.SIGTERM), []

    def stop(number: int) -> None:
        received.append(number)
        errors.print("Cleaning up. A second Ctrl-C would leave topics behind.")
        for each in stopping:
            loop.remove_signal_handler(each)
            signal.signal(each, signal.SIG_DFL)
        task.cancel()

    for number in stopping:
        loop.add_signal_handler(number, stop, number)
    try:
        return await task
    except asyncio.CancelledError:
        if not received:
            raise
        return received[0]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The cases make handlers fail on purpose, and the log of that would bury the verdicts."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(before)


def _fields(verdict: Verdict) -> dict[str, object]:
    return {
        "promise": verdict.promise,
        "title": verdict.title,
        "status": verdict.status,
        "cases": [
            {"id": result.case.id, "seconds": round(result.seconds, 2), "error": result.error}
            for result in verdict.results
        ],
    }


def _print(verdicts: list[Verdict]) -> None:
    console = Console(highlight=False, soft_wrap=True)
    for verdict in verdicts:
        count = len(verdict.results)
        console.print(
            Text.assemble(
                f"{verdict.promise:>2}  {verdict.title:<36}",
                (f"{verdict.status:<13}", _STYLES[verdict.status]),
                f"{count - len(verdict.failures)} of {count} cases passed" if count else "",
            )
        )
    for verdict in verdicts:
        for result in verdict.failures:
            console.print(_failure(result))


def _failure(result: Result) -> Text:
    # An error can quote a broker or a message, and neither may steer the terminal.
    lines = (result.error or "").splitlines()
    safe = ("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)
    return Text.assemble((f"\n{result.case.id}", "bold"), *(f"\n  {line}" for line in safe))
