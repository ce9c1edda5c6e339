"""What can be derived from a group's counts over time."""

from collections import deque
from typing import NamedTuple

from unibus.driver import Stats

HISTORY = 120
_RATE_SAMPLES = 6
_BARS = "▁▂▃▄▅▆▇█"


class _Sample(NamedTuple):
    time: float
    backlog: int | None
    dead: int | None
    published: int | None


class Trend:
    """One group's recent history. Rates are per second, over the last five intervals."""

    def __init__(self) -> None:
        self.stats = Stats()
        self.error: str | None = None
        self.paused = False
        self.retention: float | None = None
        self.near_retention: bool | None = None
        self._samples: deque[_Sample] = deque(maxlen=HISTORY)

    def add(self, time: float, stats: Stats, published: int | None = None) -> None:
        """`published` is a running count of the topic's messages, if somebody keeps one."""
        parts = stats.ready, stats.in_flight, stats.delayed
        backlog = None if stats.ready is None else sum(part or 0 for part in parts)
        self.stats, self.error = stats, None
        self._samples.append(_Sample(time, backlog, stats.dead, published))

    def fail(self, time: float, reason: str) -> None:
        self.add(time, Stats())
        self.error, self.near_retention = reason, None

    @property
    def backlog(self) -> int | None:
        return self._samples[-1].backlog if self._samples else None

    @property
    def backlogs(self) -> list[int | None]:
        """The backlog at each recent sample, oldest first."""
        return [sample.backlog for sample in self._samples]

    @property
    def backlog_rate(self) -> float | None:
        return self._rate("backlog")

    @property
    def dead_rate(self) -> float | None:
        return self._rate("dead")

    @property
    def in_rate(self) -> float | None:
        return self._rate("published")

    @property
    def out_rate(self) -> float | None:
        """What came in and did not add to the backlog has been handled or dead-lettered."""
        arriving, growth = self.in_rate, self.backlog_rate
        return None if arriving is None or growth is None else max(0.0, arriving - growth)

    @property
    def empty_in(self) -> float | None:
        """Seconds until the backlog is gone at the present rate, if it is shrinking."""
        backlog, rate = self.backlog, self.backlog_rate
        return backlog / -rate if backlog and rate is not None and rate < 0 else None

    def sparkline(self, width: int) -> str:
        """The backlog from zero to its peak, with a gap wherever it is unknown."""
        values = self.backlogs[-width:]
        # At least one message to a step, so that a stray one does not look like a peak.
        peak = max([7, *(value or 0 for value in values)])
        return "".join(" " if v is None else _BARS[round(v / peak * 7)] for v in values)

    def _rate(self, field: str) -> float | None:
        points: list[tuple[float, int]] = []
        for sample in list(self._samples)[-_RATE_SAMPLES:]:
            value = getattr(sample, field)
            # No rate spans a gap.
            points = [] if value is None else [*points, (sample.time, value)]
        if len(points) < 2 or points[-1][0] <= points[0][0]:
            return None
        return (points[-1][1] - points[0][1]) / (points[-1][0] - points[0][0])
