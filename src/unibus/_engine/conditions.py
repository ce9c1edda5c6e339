"""The one table of what is wrong with an open bus, which `health()` and heartbeats report."""

import logging
import math
import time

from unibus._telemetry import Telemetry
from unibus._util.faults import Fault
from unibus._util.logs import log
from unibus._util.text import printable
from unibus.driver import GroupSpec, Notices, TopicSpec

RECENT = 600.0
"""For how many seconds a warning about a past event stands after the latest of its kind."""


class Conditions(Notices):
    """A fault keeps work from being done. A warning deserves a look, and is no reason to restart.

    Each is logged when it begins. A subject is its key in `Health`.
    """

    def __init__(self, telemetry: Telemetry | None = None) -> None:
        self._faults: dict[Fault, str] = {}
        self._telemetry = telemetry
        self._standing: dict[tuple[str, str], tuple[str, float]] = {}
        """The text and the end of each, by its subject and its cause."""
        self._lost: dict[str, int] = {}

    def fault(self, subject: str, what: str) -> Fault:
        return Fault(what, subject, self._faults)

    def reasons(self) -> dict[str, str]:
        """For each subject, the fault that began first."""
        return {subject: fault.reason or "" for fault, subject in reversed(self._faults.items())}

    def show(
        self,
        subject: str,
        cause: str,
        text: str,
        seconds: float = math.inf,
        error: BaseException | None = None,
    ) -> None:
        """Raise or renew a warning."""
        now = time.monotonic()
        _, until = self._standing.get((subject, cause), ("", -math.inf))
        self._standing[subject, cause] = text, now + seconds
        if until < now:
            self._log(logging.WARNING, subject, text, error)

    def hide(self, subject: str, cause: str) -> bool:
        """End a warning, and say whether there was one."""
        return self._standing.pop((subject, cause), None) is not None

    def warnings(self) -> dict[str, str]:
        now, found = time.monotonic(), dict[str, list[str]]()
        for (subject, _), (text, until) in self._standing.items():
            if until >= now:
                found.setdefault(subject, []).append(text)
        return {subject: " ".join(texts) for subject, texts in found.items()}

    # What adapters call

    def warn(self, about: TopicSpec | GroupSpec | None, cause: str, text: str) -> None:
        self.show(subject_of(about), cause, text)

    def clear(self, about: TopicSpec | GroupSpec | None, cause: str) -> None:
        self.hide(subject_of(about), cause)

    def lost(self, group: GroupSpec, count: int | None, reason: str) -> None:
        subject, now = subject_of(group), time.monotonic()
        if self._telemetry is not None:
            name = None if group.temporary else group.name
            self._telemetry.lost(group.topic.name, name, count or 1)
        _, until = self._standing.get((subject, "lost"), ("", -math.inf))
        total = self._lost[subject] = (count or 1) + (self._lost[subject] if until >= now else 0)
        text = (
            f"The broker removed {'at least ' * (count is None)}{total:,} of this group's "
            f"messages before they were handled: {reason.rstrip('.')}."
        )
        # A loss that goes on is logged again whenever it has doubled.
        if total.bit_length() > (total - (count or 1)).bit_length():
            self._log(logging.ERROR, subject, text)
        self._standing[subject, "lost"] = text, now + RECENT

    def _log(self, level: int, subject: str, text: str, error: BaseException | None = None) -> None:
        topic, slash, group = subject.partition("/")
        fields = {"topic": topic, "group": group} if slash else {}
        log.log(level, "%s: %s", subject, printable(text), exc_info=error, extra=fields)


def subject_of(about: TopicSpec | GroupSpec | None) -> str:
    if isinstance(about, GroupSpec):
        return f"{about.topic.name}/{'(temporary)' if about.temporary else about.name}"
    return "connection" if about is None else about.name
