"""Running the scenarios and the features: a fresh broker for each backend, a process for a case."""

import argparse
import asyncio
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import localbrokers
from benchmarks import bill
from benchmarks.features import FEATURES
from benchmarks.work import SCALED, SCENARIOS

ROOT = Path(__file__).parent.parent
TIMEOUT = 240

CASES = {
    "scenarios": SCENARIOS,
    "features": {name: (f.broker,) for name, f in FEATURES.items()} | {"bill": tuple(bill.LIMITS)},
}
"""The cases of each part, with their backends."""


def measure(part: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield a row as each case ends."""
    passed = ("size", "loop", "rounds", "payloads", "profile") if part == "features" else ()
    for broker in (*SCALED, "sqs"):
        cases = [c for c, on in CASES[part].items() if c in options.only and broker in on]
        if not cases or broker not in options.backends:
            continue
        with contextlib.ExitStack() as stack:
            start = functools.cache(lambda name: stack.enter_context(localbrokers.start(name)))
            for case in cases:
                row = {"broker": broker, "contender": "unibus", "case": case}
                if case == "bill":
                    # Never a given broker, where others may be declaring too.
                    yield row | asyncio.run(bill.measure(start(broker)))
                    continue
                order = {name: getattr(options, name) for name in passed or ("size", "loop")}
                order |= {"url": _url(broker, start, stack), "tidy": bool(_given(broker))}
                if part == "features" and (store := FEATURES[case].store):
                    order["store"] = _url(store, start, stack)
                for contender in _contenders(broker, case):
                    row = row | {"contender": contender}
                    yield row | _run(f"benchmarks.{part}", row | order)


def _given(name: str) -> str | None:
    return os.environ.get(f"UNIBUS_TEST_{name.upper()}_URL")


def _url(
    name: str, start: Callable[[str], localbrokers.Broker], stack: contextlib.ExitStack
) -> str:
    if name == "sqlite":
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="unibus-bench"))
        return f"sqlite:///{folder}/bus.db"
    return _given(name) or start(name).url


def _contenders(broker: str, case: str) -> tuple[str, ...]:
    return ("unibus", "plain") if (broker, case) == ("kafka", "subscriptions") else ("unibus",)


def _run(module: str, order: dict[str, Any]) -> dict[str, Any]:
    """A case's figures, or its `error`. Its log and traceback go to standard error."""
    began, arguments = time.monotonic(), ("-m", module, json.dumps(order))
    inherited = {n: v for n, v in os.environ.items() if not n.startswith(("UNIBUS_", "OTEL_"))}
    command, environment = [sys.executable, *arguments], inherited | localbrokers.AWS_ENV
    try:
        done = subprocess.run(
            command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, timeout=TIMEOUT, check=True
        )
        figures = json.loads(done.stdout)
    except subprocess.TimeoutExpired:
        figures = {"error": f"It did not end within {TIMEOUT} s."}
    except subprocess.CalledProcessError as error:
        figures = {"error": f"It failed with exit status {error.returncode}."}
    what = " ".join(order[name] for name in ("broker", "case", "contender"))
    print(f"{time.monotonic() - began:5.1f} s  {what}  {figures}", file=sys.stderr)
    return figures
