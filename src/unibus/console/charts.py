"""Figures over time, as SVG paths in a box of 100 by 100."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

Point: TypeAlias = tuple[float, float | None]
"""A time and a value, which is None where it is unknown."""

_POINTS = 240
TIME_UNITS = {"d": 86_400, "h": 3600, "min": 60, "s": 1}


class History:
    """All of a figure's past in a fixed space: when that is full, pairs merge into their peak."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self._samples_per_point = 1
        self._in_last = 0

    def add(self, time: float, value: float | None) -> None:
        if self._in_last:
            self.points[-1] = _merged(self.points[-1], (time, value))
        else:
            self.points.append((time, value))
        self._in_last = (self._in_last + 1) % self._samples_per_point
        if len(self.points) == _POINTS and not self._in_last:
            self.points = list(map(_merged, self.points[::2], self.points[1::2]))
            self._samples_per_point *= 2


def _merged(first: Point, second: Point) -> Point:
    return first[0], max((p[1] for p in (first, second) if p[1] is not None), default=None)


@dataclass(frozen=True)
class Chart:
    line: str
    area: str
    top: float
    """The value at the upper edge. The lower one is zero."""


def chart(points: Sequence[Point], is_age: bool = False) -> Chart | None:
    """None if there is nothing to draw yet."""
    values = [value for _, value in points if value is not None]
    if len(values) < 2 or points[-1][0] <= points[0][0]:
        return None
    # At least ten, so that a stray message does not look like a peak.
    peak = max(10, *values)
    unit = next(size for size in TIME_UNITS.values() if size <= peak) if is_age else 1
    scale = unit * 10 ** math.floor(math.log10(peak / unit))
    top = next(step * scale for step in (1, 2, 3, 4, 6, 8, 10) if step * scale >= peak)
    start, width = points[0][0], points[-1][0] - points[0][0]
    line = area = ""
    for known, run in itertools.groupby(points, lambda point: point[1] is not None):
        if known:
            spots = [((t - start) / width * 100, 100 - (v or 0) / top * 100) for t, v in run]
            path = "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in spots)
            line += path
            area += f"{path}V100H{spots[0][0]:.1f}Z"
    return Chart(line, area, top)


def sparkline(values: Sequence[float | None]) -> Chart | None:
    return chart(list(enumerate(values[-30:])))
