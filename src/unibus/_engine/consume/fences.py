"""Fences: markers that tell another process when a partition's earlier messages are finished."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from unibus._codec import wire
from unibus._engine.consume.job import Job
from unibus.driver import Delivery, Envelope

_FENCE = "fence"


def fence(partition: int) -> Envelope:
    headers = {wire.REQUIRES: _FENCE, wire.KEY: "unibus-fence"}
    return Envelope(b"fence", headers, wire.new_id(), headers[wire.KEY], partition)


def is_fence(delivery: Delivery) -> bool:
    return delivery.headers.get(wire.REQUIRES) == _FENCE


class Fences:
    """A fence is acknowledged only after every message that came before it in its partition."""

    def __init__(self) -> None:
        self.held: list[tuple[set[Job], list[Job]]] = []
        """Messages that are unfinished, each set with the fences behind it."""

    def hold(self, fences: Sequence[Job], jobs: Iterable[Job]) -> list[Job]:
        """Take one session's new fences, and return those that nothing is ahead of."""
        ahead: dict[int | None, set[Job]] = {}
        for job in jobs:
            if job.lane is not None or job.abandoned:
                ahead.setdefault(job.delivery.partition, set()).add(job)
        for partition, earlier in ahead.items():
            if behind := [job for job in fences if job.delivery.partition == partition]:
                self.held.append((earlier, behind))
        return [job for job in fences if job.delivery.partition not in ahead]

    def after(self, retired: Sequence[Job]) -> list[tuple[Job, bool]]:
        """The fences that no longer wait, each with whether all before it were finished."""
        freed, held, self.held = [], self.held, []
        for earlier, behind in held:
            given_up = any(job.abandoned for job in earlier.intersection(retired))
            earlier.difference_update(retired)
            if earlier and not given_up:
                self.held.append((earlier, behind))
            else:
                freed += [(job, not given_up) for job in behind]
        return freed
