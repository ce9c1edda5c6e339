"""Everything that changes the broker, and the log of it."""

import asyncio
from collections.abc import Awaitable, Callable, Collection

from unibus import Bus, DeadLetter, NotFound
from unibus._admin import KeyStatus, operations
from unibus._admin.application import Group
from unibus._admin.edits import Edit, Edits
from unibus._util.text import printable
from unibus.console.readings import Readings
from unibus.console.sampler import Row, Sampler
from unibus.console.tasks import Tasks, Work, log

_KEPT = 50
_IDS_LOGGED = 10


class Job(Work):
    """An action. Its id is made from what was asked, so that a repeated request finds it."""

    def __init__(self, id: str, verb: str, name: Group, subjects: Collection[str]) -> None:
        super().__init__(id)
        self.verb, self.total, (self.topic, self.group) = verb, len(subjects), name
        self.named = f" ({', '.join(subjects)})" if self.total <= _IDS_LOGGED else ""
        self.count = 0
        """How many it has reached, and in the end how many it has changed."""
        self.ref: str | None = None
        self.draft: str | None = None
        """What was typed for an edit of the entry `ref`, so that a refusal loses none of it."""


def record(user: str, name: Group, text: str) -> None:
    # A warning, so that it shows under the logging that an application has by default.
    fields = {"topic": name[0], "group": name[1], "user": user}
    log.warning("%s/%s: %s, for %s.", *name, printable(text), user, extra=fields)


class Actions:
    def __init__(self, bus: Bus, handlers: Bus, tasks: Tasks, sampler: Sampler, readings: Readings):
        """`handlers` is the application's bus, whose models validate an edit."""
        self.jobs: dict[str, Job] = {}
        self._bus, self._handlers, self._tasks = bus, handlers, tasks
        self._sampler, self._readings = sampler, readings

    def running(self, name: Group) -> list[Job]:
        return [j for j in self.jobs.values() if (j.topic, j.group) == name and not j.done.is_set()]

    def begun(self, id: str) -> Job | None:
        """The job for a request, unless it has failed and may be tried again."""
        return job if (job := self.jobs.get(id)) and job.error is None else None

    async def set_paused(self, user: str, row: Row, paused: bool) -> None:
        name, verb = (row.topic, row.group), "pause" if paused else "resume"
        record(user, name, f"{verb} begins")
        try:
            await (self._bus.pause if paused else self._bus.resume)(*name)
        except Exception as error:
            record(user, name, f"{verb} failed ({error})")
            raise
        record(user, name, f"{verb} is done")
        row.set_paused(paused)
        self._sampler.sample_now()

    def move(self, id: str, user: str, verb: str, name: Group, entry_ids: Collection[str]) -> Job:
        """Redrive or purge exactly these entries."""
        job, letters = Job(id, verb, name, entry_ids), self._bus.dead_letters(*name)
        wanted, move = set(entry_ids), letters.purge if verb == "purge" else letters.redrive

        def reached(entry: DeadLetter) -> bool:
            job.count += 1
            return True

        return self._start(user, job, lambda: move(wanted, where=reached))

    def edit(self, id: str, user: str, name: Group, edit: Edit, ref: str, draft: str) -> Job:
        async def work() -> int:
            letters = operations(self._bus).dead_letters(*name, operations(self._handlers))
            if not (await Edits([edit]).redrive(letters)).count:
                raise NotFound("The dead letter was not found, so nothing was sent.")
            return 1

        job = Job(id, "edit", name, [edit.entry_id])
        job.ref, job.draft = ref, draft
        return self._start(user, job, work)

    def end_wait(self, id: str, user: str, verb: str, key: KeyStatus) -> Job:
        async def work() -> int:
            await operations(self._bus).end_wait(key, verb)
            return 1

        return self._start(user, Job(id, verb, (key.topic, key.group), [repr(key.key)]), work)

    def _start(self, user: str, job: Job, work: Callable[[], Awaitable[int]]) -> Job:
        if begun := self.begun(job.id):
            return begun
        name, what = (job.topic, job.group), f"{job.verb} {job.id}"

        async def change() -> None:
            try:
                job.count = await work()
            except asyncio.CancelledError:
                record(user, name, f"{what} was cut short by the console's stop")
                raise
            record(user, name, f"{what} is done, with {job.count:,} of {job.total:,}")

        async def run() -> None:
            await job.run(change())
            if job.error:
                record(user, name, f"{what} failed ({job.error})")
            self._readings.changed(name)
            self._sampler.sample_now()

        record(user, name, f"{what} begins, of {job.total:,} in all{job.named}")
        for old in [old for old in self.jobs.values() if old.done.is_set()][:-_KEPT]:
            del self.jobs[old.id]
        self.jobs[job.id] = job
        self._tasks.start(run())
        return job
