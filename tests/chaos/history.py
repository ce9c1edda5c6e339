"""Histories: one append-only file of JSON lines for each process.

Every event has `e`, its kind, and `t`, the time on the machine's monotonic clock. A reader adds
`by`, the name of the process. checker.py lists the kinds.
"""

import json
import os
import time
from pathlib import Path


class Writer:
    """Each event is one unbuffered write, so it outlives a SIGKILL that follows at once."""

    def __init__(self, folder, name):
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        self.folder = Path(folder)
        self._file = os.open(self.folder / f"{name}.jsonl", flags, 0o644)

    def write(self, kind, /, **fields):
        line = json.dumps({"e": kind, "t": time.monotonic(), **fields}, separators=(",", ":"))
        os.write(self._file, line.encode() + b"\n")

    def close(self):
        os.close(self._file)


class Reader:
    """Follows the histories in a folder while they grow."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._offsets = {}

    def news(self):
        """The events since the last call. A line that is not complete yet is left for later."""
        events = []
        for entry in os.scandir(self._folder):
            name, suffix = os.path.splitext(entry.name)
            offset = self._offsets.get(name, 0)
            if suffix != ".jsonl" or entry.stat().st_size == offset:
                continue
            with open(entry, "rb") as file:
                file.seek(offset)
                data = file.read()
            data = data[: data.rfind(b"\n") + 1]
            self._offsets[name] = offset + len(data)
            events += [{**json.loads(line), "by": name} for line in data.splitlines()]
        return sorted(events, key=lambda event: event["t"])
