"""The checks. They run on the wheel's Python, in namespaces that have no way out."""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import unibus
from localbrokers import AWS_ENV

from . import inventory, podman

WORK = Path.cwd()
CONTRACT = [str(WORK / "venv/bin/unibus"), "contract"]
SUITE_SECONDS = 3600

# The command must bring its own AWS credentials, and must not need the checkout.
_HIDDEN = ("PYTHONPATH", *AWS_ENV)

failures: list[str] = []


def report(held: object, claim: str, evidence: object = "") -> None:
    print(f"ok      {claim}" if held else f"FAILED  {claim}\n{evidence}", flush=True)
    if not held:
        failures.append(claim)


def environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _HIDDEN}


def contract(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [*CONTRACT, *arguments],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=SUITE_SECONDS,
    )


def suite(name: str, options: list[str]) -> None:
    """The container is kept, so that the broker can be asked what it still holds."""
    started = time.monotonic()
    ran = contract("--container", name, "--keep", "--json", *options)
    verdicts = [json.loads(line) for line in ran.stdout.splitlines()]
    cases = [case for verdict in verdicts for case in verdict["cases"]]
    errors = [f"{case['id']}: {case['error']}" for case in cases if case["error"] is not None]
    caveat = f", on {verdicts[0]['caveat']}" if verdicts and verdicts[0]["caveat"] else ""
    report(
        ran.returncode == 0 and cases and not errors,
        f"{name}: {len(cases) - len(errors)} of {len(cases)} cases pass "
        f"in {time.monotonic() - started:.0f} s{caveat}",
        "\n".join([*errors, ran.stderr]),
    )
    for kept in podman.containers():
        try:
            hosts = {port["host_ip"] for port in kept["Ports"] or []}
            report(hosts == {"127.0.0.1"}, f"{name}: published on loopback only", hosts)
            if verdicts:
                audit(name, verdicts[0]["url"], verdicts[0]["container"])
        finally:
            podman.run("podman", "rm", "--force", "--volumes", "--time=0", kept["Id"])


def audit(name: str, url: str, container: str) -> None:
    left = inventory.ASK[name](url, container)
    report(not left, f"{name}: the broker holds nothing", "\n".join(left))

    async def plant() -> None:
        async with unibus.Bus(url, namespace="planted") as bus:
            await bus.publish(unibus.Topic("planted"), b"")

    asyncio.run(plant())
    seen = inventory.ASK[name](url, container)
    report(any("planted" in line for line in seen), f"{name}: a planted topic does show", seen)


def removal(names: list[str]) -> None:
    """However the command ends, its container goes."""
    words = ["all"] if len(names) == len(inventory.ASK) else names
    ran = contract(*(f"--container={word}" for word in words), "--promise=12")
    report(
        (ran.returncode, ran.stdout.count("Image: "), podman.containers()) == (0, len(names), []),
        f"--container {' '.join(words)} removes each container",
        ran.stdout + ran.stderr,
    )

    command = [*CONTRACT, "--container", names[0]]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        running = podman.until(lambda: any(c["State"] == "running" for c in podman.containers()))
        process.terminate()
        errors = process.communicate(timeout=podman.TIMEOUT)[1]
    report(
        (running, process.returncode, podman.containers()) == (True, 130, []),
        "SIGTERM removes the container",
        errors,
    )

    # Nothing listens on this port, in a namespace that is all ours.
    ran = contract("--container", names[0], "--image", "127.0.0.1:1/missing:1")
    said = ran.returncode == 1 and "Error: Cannot pull" in ran.stderr
    report(said and not podman.containers(), "a missing image is a plain error", ran.stderr)


def other_processes() -> list[str]:
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        if int(folder.name) not in (1, os.getpid()):
            with suppress(OSError):
                found.append((folder / "cmdline").read_text().replace("\0", " "))
    return found


def main() -> int:
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    if os.getppid() != 1 or routes:
        sys.exit("error: this mounts over /run, and is only for scripts/test-containers to start")
    names = [word for word in sys.argv[1:] if not word.startswith("-")]
    options = [word for word in sys.argv[1:] if word.startswith("-")]
    os.environ.update(AWS_ENV)
    where = Path(unibus.__file__)
    report(where.is_relative_to(WORK), "unibus comes from the installed wheel", where)
    with podman.service(WORK):
        for name in names:
            os.environ[f"UNIBUS_TEST_{name.upper()}_IMAGE"] = podman.load(name, WORK)
            suite(name, options)
        removal(names)
        left = [*podman.containers(), *podman.run("podman", "volume", "ls", "--quiet").split()]
        report(not left, "no container or volume is left", left)
    report(podman.until(lambda: not other_processes()), "no process is left", other_processes())
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
