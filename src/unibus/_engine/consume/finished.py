"""Messages that were handled here after their lease had run out."""

import weakref
from collections.abc import Hashable

from unibus._engine.consume.holds import DONE, Hold
from unibus._engine.consume.job import QUEUED, Job, State
from unibus._engine.steps.attempt import Outcome

_MAX_FINISHED = 10_000


class FinishedLate:
    """If a message comes back only because its handler outlasted the lease, it is done.

    Otherwise one that always holds the event loop or the GIL for that long would never end.

    On an ordered topic the messages before it may come back too, since an acknowledgement can be
    lost with the lease. They would run again, and skipping this one would leave its key in an
    older state. So there it runs once more, after the earlier acknowledgements are safe.
    """

    def __init__(self, *, ordered: bool) -> None:
        self.hold = Hold(self._applies, self._look)
        self._ordered = ordered
        self._happened = False
        self._identities: dict[Hashable, bool] = {}
        self._flushed: weakref.WeakSet[Job] = weakref.WeakSet()

    def add(self, job: Job) -> None:
        self._happened = True
        if (identity := job.identity()) is not None and (job in self._flushed or not self._ordered):
            self._identities[identity] = True
            if len(self._identities) > _MAX_FINISHED:
                del self._identities[next(iter(self._identities))]

    def _applies(self, job: Job) -> State | None:
        return QUEUED if self._happened and job.delivery.count > 1 else None

    async def _look(self, job: Job) -> Outcome:
        if self._identities.pop(job.identity(), False):
            return DONE
        if self._ordered and await job.session.flush():
            self._flushed.add(job)
        return None
