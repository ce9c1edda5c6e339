"""One row of a matrix: a process of its own, and what it found."""

import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path

from localbrokers import AWS_ENV, KINDS
from localbrokers.install import PROJECT, cache_dir, cached, conda, locked, run
from unibus.driver import digest

PYTHON_VERSION = "3.13.16"
LOOPS = ("eager", "sentry")


@dataclasses.dataclass
class Outcome:
    passed: int = 0
    unsupported: dict[str, str] = dataclasses.field(default_factory=dict)
    """By case: what the server lacks, for which `Unsupported` was seen to be raised."""
    failed: dict[str, str] = dataclasses.field(default_factory=dict)
    seconds: float = 0


def on_version(broker: str, version: str, cases: Sequence[str] = ()) -> Outcome:
    """Start that version of a broker, and run the cases whose ids contain any of `cases`."""
    KINDS[broker].install(version)  # Here, where there is a network.
    python: list[str | Path] = [sys.executable]
    if broker == "localstack":
        as_root = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
        python = ["unshare", *as_root, "--net", *python]
    name = f"UNIBUS_TEST_{broker.upper()}"
    return _child(python, broker, cases, {f"{name}_URL": "", f"{name}_VERSION": version})


def on_lowest(backend: str, cases: Sequence[str] = ()) -> Outcome:
    """Run the cases with the oldest libraries that unibus and a backend's extra allow."""
    pins = lowest(backend)
    # With no source archive, as for Lambda or an image that has no compiler.
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:", *pins
    name = f"lowest-{sys.implementation.cache_tag}-{digest(*pins)}"
    folder = cached(name, lambda target: run([*pip, "--target", target]))
    path = f"{folder}{os.pathsep}{PROJECT / 'scripts'}"
    return _child([sys.executable], backend, cases, {"PYTHONPATH": path})


def lowest(extra: str) -> list[str]:
    """The requirements of unibus and of an extra, each pinned to its lower bound."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"][extra]]
    pins = [re.sub(r">=([^,;]+)[^;]*", r"==\1", requirement) for requirement in wanted]
    # boto3 would take the newest botocore of its series, which is what does the work.
    return pins + [pin.replace("boto3", "botocore") for pin in pins if pin.startswith("boto3=")]


def under_loop(loop: str, backend: str, url: str, cases: Sequence[str] = ()) -> Outcome:
    """Run the cases on a running broker, with one of `LOOPS` in every process."""
    python = eager_python() if loop == "eager" else sys.executable
    variables = {
        f"UNIBUS_TEST_{backend.upper()}_URL": url,
        "UNIBUS_TEST_LOOP": loop,
        "PYTHONDONTWRITEBYTECODE": "",  # Another Python has no use for what `make setup` compiled.
        "PYTHONPATH": f"{Path(__file__).with_name('loops')}{os.pathsep}{PROJECT / 'scripts'}",
    }
    return _child([python], backend, cases, variables)


def eager_python() -> Path:
    """A Python that has both unibus and `asyncio.eager_task_factory`, which came with 3.12."""
    if sys.version_info >= (3, 12):
        return Path(sys.executable)
    venv, wanted = PROJECT / ".venv-eager", (PROJECT / "pyproject.toml").read_text()
    python, ready = venv / "bin/python", venv / "ready"
    with locked(cache_dir() / "eager.lock"):
        if not (python.exists() and ready.exists() and ready.read_text() == wanted):
            print(f"installing unibus in {venv}", file=sys.stderr)
            if not python.exists():
                run([conda("python", PYTHON_VERSION) / "bin/python", "-m", "venv", "--clear", venv])
            project = f"{PROJECT}[rabbitmq,kafka,nats,sqs,postgres]"
            run([python, "-m", "pip", "install", "--quiet", "--editable", project])
            ready.write_text(wanted)
    return python


def _child(
    python: Sequence[str | Path], broker: str, cases: Sequence[str], variables: Mapping[str, str]
) -> Outcome:
    # The user's own settings and AWS account have no part in a run.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("UNIBUS_TEST_") or not name.startswith(("UNIBUS_", "AWS_", "SENTRY_"))
    }
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="unibus-matrix-") as folder:
        report, log = Path(folder, "outcome.json"), Path(folder, "output.log")
        with log.open("w") as output:
            status = subprocess.call(
                [*python, "-m", "matrix.child", broker, report, *cases],
                env={**inherited, **AWS_ENV, "PYTHONPATH": str(PROJECT / "scripts"), **variables},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        outcome = Outcome(**json.loads(report.read_text())) if report.exists() else Outcome()
        if status:
            ending = log.read_text(errors="replace")[-4000:].strip()
            outcome.failed["the run"] = f"It exited with status {status}:\n{ending}"
        elif not (outcome.passed or outcome.unsupported or outcome.failed):
            outcome.failed["the run"] = "No case ran."
    outcome.seconds = time.monotonic() - began
    return outcome
