"""The `scripts/brokers` command."""

import argparse
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from . import KINDS, Unavailable, daemon
from .install import PROJECT, locked

DEFAULT = ["rabbitmq", "kafka", "nats", "sqs"]

_COMMANDS = {
    "up": ("*", f"start brokers and leave them running (default: {' '.join(DEFAULT)})"),
    "down": ("*", "stop brokers and remove their data (default: all)"),
    "kill": ("+", "send SIGKILL, keeping the port and the data"),
    "start": ("+", "start a killed broker again"),
    "install": ("*", "only fill the cache (default: as for up)"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="scripts/brokers", description=f"Run local brokers: {', '.join(KINDS)}."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for command, (count, summary) in _COMMANDS.items():
        subparser = commands.add_parser(command, help=summary, description=summary)
        subparser.add_argument("names", nargs=count, metavar="NAME")
    commands.add_parser("serve").add_argument("names", nargs=1)  # What `up` leaves running.
    return parser


def _progress(text: str) -> None:
    sys.stderr.write(f"{text}\n")  # One write, so that threads do not mix their lines.


def _up(name: str) -> str:
    with suppress(daemon.NotRunning):
        return daemon.send(name, "start")
    KINDS[name].install()  # Here, where the user sees its progress.
    _progress(f"{name}: starting")
    return daemon.launch(name, PROJECT / "scripts/brokers")


def _run(command: str, name: str) -> str | None:
    """Do one command for one broker, and return the URL to print, if any."""
    if command == "install":
        KINDS[name].install()
        _progress(f"{name}: installed")
        return None
    with locked(Path(f"{name}.lock")):
        if command == "down":
            with suppress(daemon.NotRunning):
                daemon.send(name, "stop")
                _progress(f"{name}: stopped")
            return None
        if command == "kill":
            daemon.send(name, "kill")
            _progress(f"{name}: killed")
            return None
        url = _up(name) if command == "up" else daemon.send(name, "start")
        _progress(f"{name}: ready")
        return url


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    names = list(dict.fromkeys(args.names or (KINDS if args.command == "down" else DEFAULT)))
    for name in names:
        if name not in KINDS:
            parser.error(f"unknown broker {name!r}; choose from {', '.join(KINDS)}")

    state = Path(os.environ.get("UNIBUS_BROKERS_DIR") or PROJECT / ".brokers")
    try:
        state.mkdir(parents=True, exist_ok=True)
        os.chdir(state)
    except OSError as error:
        _progress(f"error: cannot keep state in {state} ({error}); set UNIBUS_BROKERS_DIR")
        return 1
    if args.command == "serve":
        daemon.serve(names[0])
        return 0

    # Ctrl-C ends the command at once. A daemon that is still starting then stops itself.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    status = 0
    with ThreadPoolExecutor(len(names)) as pool:
        results = {name: pool.submit(_run, args.command, name) for name in names}
        for name, result in results.items():
            try:
                if url := result.result():
                    print(f"{name}={url}", flush=True)
            except (Unavailable, daemon.NotRunning, OSError) as error:
                _progress(f"error: {error}")
                status = 1
    return status
