"""A schedule: when its ticks are, and the topic that carries them."""

import bisect
import contextlib
import math
import zoneinfo
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo

from cronsim import CronSim, CronSimError

from unibus._api.topic import Topic
from unibus._util.validators import Duration, checked_name, seconds
from unibus.errors import ConfigError

KEY = "tick"
"""Every tick has this key, and so no two run at once."""


def schedule_topic(name: str) -> Topic[datetime]:
    """Its only group has the schedule's name."""
    name = f"every.{checked_name(name, 'schedule')}"
    return Topic(name, datetime, ordered=True, partitions=1, groups=[])


@dataclass(frozen=True)
class Schedule:
    """Times are seconds since the epoch, since local ones repeat when the clocks go back."""

    when: str | float
    """A cron line, or seconds in whole milliseconds."""
    tz: str
    missed: str

    @classmethod
    def checked(cls, when: Duration, tz: str, missed: str = "latest") -> "Schedule":
        if missed not in ("latest", "skip"):
            raise ConfigError(f'missed must be "latest" or "skip", not {missed!r}.')
        _zone(tz)
        with contextlib.suppress(ConfigError):
            if period := round(seconds(when, "when"), 3):
                return cls(period, tz, missed)
        # With a sixth field for seconds, cronsim runs a daily job twice when the clocks go back.
        if not isinstance(when, str) or len(when.split()) != 5:
            raise ConfigError(
                'A schedule takes a cron line of five fields, such as "30 2 * * *", or a duration '
                f'of 1 ms or more, such as "5m", not {when!r}.'
            )
        try:
            next(CronSim(when, datetime.now(UTC)))
        except (CronSimError, StopIteration) as error:
            reason = str(error) or "It matches no date"
            raise ConfigError(f"Cannot use the cron line {when!r}. {reason}.") from None
        return cls(" ".join(when.split()), tz, missed)

    def local(self, tick: float) -> datetime:
        return datetime.fromtimestamp(tick, _zone(self.tz))

    def after(self, time: float) -> float:
        """The first tick that is later than a time."""
        if not isinstance(self.when, str):
            return round(self.latest(time, -math.inf) + self.when, 3)
        # Started in the hour that repeats, cronsim begins with ticks that are past.
        ticks = (tick.timestamp() for tick in CronSim(self.when, self.local(math.floor(time))))
        return next((tick for tick in ticks if tick > time), math.inf)

    def latest(self, time: float, since: float) -> float:
        """The last tick up to a time, or 0 if there is none after `since`."""
        if isinstance(self.when, str):
            # Run backwards, cronsim misses a tick that it moved out of a skipped hour.
            span = range(math.floor(since), math.floor(time) + 1)
            tick = float(span.start + bisect.bisect(span, time, key=self.after))
        else:
            period = round(self.when * 1000)
            tick = round(time * 1000) // period * period / 1000
        return tick if tick > since else 0.0


def _zone(name: str) -> tzinfo:
    try:
        return UTC if name == "UTC" else zoneinfo.ZoneInfo(name)  # UTC needs no zone files.
    except (KeyError, ValueError, TypeError, OSError):
        hint = 'Give a name such as "Europe/Berlin". A host without zones needs the package tzdata.'
        raise ConfigError(f"Unknown time zone {name!r}. {hint}") from None
