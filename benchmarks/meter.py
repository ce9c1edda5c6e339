"""Timing and profiling one stretch of a trial."""

import cProfile
import pstats
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any

_TOP = 12


class Meter:
    """The CPU of the whole process, threads and kernel time included, inside `with` blocks."""

    def __init__(self, profile: bool) -> None:
        # Without `builtins`, the time of a C function counts for the code that called it.
        self._profiler = cProfile.Profile(builtins=False) if profile else None
        self.cpu = self.wall = 0.0

    def __enter__(self) -> "Meter":
        if self._profiler:
            self._profiler.enable()
        self._began = time.process_time(), time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self.cpu += time.process_time() - self._began[0]
        self.wall += time.perf_counter() - self._began[1]
        if self._profiler:
            self._profiler.disable()

    def figures(self, messages: int, seconds: float | None = None) -> dict[str, Any]:
        figures: dict[str, Any] = {
            "messages": messages,
            "cpu_us": round(self.cpu / messages * 1e6, 2),
            "rate": round(messages / (seconds or self.wall), 1),
        }
        if self._profiler:
            figures["profile"] = _summary(self._profiler, messages)
        return figures


def _summary(profiler: cProfile.Profile, messages: int) -> dict[str, Any]:
    """Shares of the time by package, and the functions with the most time of their own."""
    packages: Counter[str] = Counter()
    functions = []
    for (file, _, name), (_, calls, own, *_) in pstats.Stats(profiler).stats.items():
        package, module = _place(file)
        packages[package] += own
        functions.append((own, f"{module}:{name}", calls))
    total = packages.total()
    return {
        "packages": {name: round(own / total, 3) for name, own in packages.most_common(8)},
        "functions": [
            {"name": name, "share": round(own / total, 3), "calls": round(calls / messages, 2)}
            for own, name, calls in sorted(functions, reverse=True)[: 3 * _TOP]
        ],
    }


def _place(file: str) -> tuple[str, str]:
    """A file's package, and its path from there."""
    parts = Path(file).parts
    for index in reversed(range(len(parts) - 1)):
        part = parts[index]
        if part in ("site-packages", "src", "adapters") or part.startswith("python3"):
            package = parts[index + 1].removesuffix(".py")
            if part.startswith("python3") and package != "asyncio":
                package = "standard library"
            return package, "/".join(parts[index + 1 :])
        if part == "benchmarks":
            return part, "/".join(parts[index:])
    return "generated code", file


def peak_mb() -> float:
    """This program's own, on Linux. `getrusage` would begin with that of its parent."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return round(int(kilobytes) / 1024, 1)
