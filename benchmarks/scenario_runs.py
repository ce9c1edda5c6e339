"""Running the scenarios: a fresh broker for each backend, and a process for each case."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import localbrokers
from benchmarks.work import SCALED, SCENARIOS

SCRIPT = Path(__file__).with_name("scenarios.py")
TIMEOUT = 240


def measure(options: argparse.Namespace, setting: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the run so far after each case: its setting, and its rows."""
    began, rows = time.monotonic(), []
    setting = {name: setting[name] for name in ("arguments", "machine", "python", "loop", "load")}
    for broker in (*SCALED, "sqs"):
        cases = [case for case in SCENARIOS if case in options.only and broker in SCENARIOS[case]]
        if not cases or broker not in options.backends:
            continue
        with contextlib.ExitStack() as stack:
            url = given = os.environ.get(f"UNIBUS_TEST_{broker.upper()}_URL")
            if broker == "sqlite":
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="unibus-bench"))
                url = f"sqlite:///{folder}/bus.db"
            elif not given:
                url = stack.enter_context(localbrokers.start(broker)).url
            for case in cases:
                for contender in _contenders(broker, case):
                    row = {"broker": broker, "contender": contender, "case": case}
                    order = {"url": url, "size": options.size, "loop": options.loop}
                    rows.append(row | _run(row | order | {"tidy": bool(given)}))
                    yield setting | {"seconds": round(time.monotonic() - began), "rows": rows}


def _contenders(broker: str, case: str) -> tuple[str, ...]:
    return ("unibus", "plain") if (broker, case) == ("kafka", "subscriptions") else ("unibus",)


def _run(order: dict[str, Any]) -> dict[str, Any]:
    """A case's figures, or its `error`. Its log and traceback go to standard error."""
    began, arguments = time.monotonic(), (str(SCRIPT), json.dumps(order))
    inherited = {n: v for n, v in os.environ.items() if not n.startswith(("UNIBUS_", "OTEL_"))}
    command, environment = [sys.executable, *arguments], inherited | localbrokers.AWS_ENV
    try:
        done = subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, timeout=TIMEOUT, check=True
        )
        figures = json.loads(done.stdout)
    except subprocess.TimeoutExpired:
        figures = {"error": f"It did not end within {TIMEOUT} s."}
    except subprocess.CalledProcessError as error:
        figures = {"error": f"It failed with exit status {error.returncode}."}
    what = " ".join(order[name] for name in ("broker", "case", "contender"))
    print(f"{time.monotonic() - began:5.1f} s  {what}  {figures}", file=sys.stderr)
    return figures
