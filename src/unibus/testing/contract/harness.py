"""What a case works with: a throwaway namespace, buses, workers, and waits that say what failed."""

import asyncio
import inspect
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, ExitStack
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

from unibus import Bus, DeadLetter, Message, Outgoing, Reject, Stats, Topic, UnibusError
from unibus.bus import engine_of
from unibus.driver.tasks import wait_for
from unibus.testing.contract import checks
from unibus.testing.contract.checks import Broken, check, equal, same_items, show
from unibus.testing.contract.history import SENTINEL, History, Process

PATIENCE = 75.0
"""Seconds for any one wait. AWS takes a minute to free the name of a deleted queue."""

SHORTEST_DEADLINE = 30.0
"""Seconds for a whole case, however little the patience."""

NAMESPACE = "contract"
GROUP = "g"
PARTITIONS = 4

Behaviour: TypeAlias = Callable[[Message[bytes]], Awaitable[None] | None]


class Worker:
    """A bus that runs its handlers in a task of this process."""

    def __init__(self, bus: Bus, groups: list[str] | None) -> None:
        self.bus = bus
        self.started = asyncio.Event()
        self.stopping = asyncio.Event()
        self.task = asyncio.create_task(self._run(groups))
        self.task.add_done_callback(lambda _: self.started.set())

    async def _run(self, groups: list[str] | None) -> None:
        async with self.bus.running(groups=groups):
            self.started.set()
            await self.stopping.wait()

    async def stop(self) -> None:
        self.stopping.set()
        await self.task


class Harness:
    """One run of one case."""

    def __init__(
        self, url: str, options: Mapping[str, Any], patience: float, namespace: str = NAMESPACE
    ) -> None:
        self.url = url
        self.options = dict(options)
        self.patience = patience
        self.namespace = throwaway(namespace)
        self.client = self.bus()
        """An open bus with no subscriptions."""
        self.capabilities = self.client.capabilities
        self.over = False
        """The case has ended or is to end, so waits and handlers that block a thread give up."""
        # The user's settings can bind a topic to a real resource by name, in any namespace.
        self._prefix = f"c{secrets.token_hex(3)}"
        self._client_open = AsyncExitStack()
        self._topics: dict[tuple[str, str], None] = {}
        self._histories: list[History] = []
        self._workers: list[Worker] = []
        self._processes: list[Process] = []
        self._folders = ExitStack()
        self._numbers = itertools.count(1)
        self._waits: list[Callable[[], str]] = []
        self._slowness = 0.0

    # Things to work with

    def name(
        self, suffix: str = "", *, length: int = 0, namespace: str | None = None, prefix: str = ""
    ) -> str:
        """A topic name that is deleted afterwards, padded in the middle to `length`."""
        name = prefix + self._prefix.ljust(length - len(suffix), "x") + suffix
        self._topics[namespace or self.namespace, name] = None
        return name

    def topic(self, suffix: str = "", model: Any = None, **options: Any) -> Topic[Any]:
        options.setdefault("partitions", PARTITIONS)
        return Topic(self.name(suffix), model, **options)

    def settings(self, **settings: Any) -> dict[str, Any]:
        """Arguments for `Bus`. The deadlines are long because no case here measures speed."""
        deadline = max(self.patience, 10)
        # Passed even where they are the defaults, to override an application's own settings.
        return {
            "namespace": self.namespace,
            "options": self.options,
            "provision": True,
            "store": f"memory://{self.namespace}",
            "blob_store": "",
            "max_body_bytes": 2**28,
            "publish_timeout": deadline,
            "connect_timeout": deadline,
            "grace": deadline,
        } | settings

    def bus(self, **settings: Any) -> Bus:
        return Bus(self.url, **self.settings(**settings))

    def server_lacks(self) -> Mapping[str, str]:
        """The capabilities that the backend has and this server does not, with the reasons."""
        return engine_of(self.client).runtime().connection.transport.lacks

    def history(self) -> History:
        self._histories.append(History())
        return self._histories[-1]

    @cached_property
    def folder(self) -> Path:
        return Path(self._folders.enter_context(TemporaryDirectory(prefix="unibus-contract-")))

    @property
    def for_ever(self) -> float:
        """Seconds, as a lease or a backoff, that outlast any wait."""
        return max(2 * self.patience, 60)

    def short_lease(self, least: float = 2) -> float:
        """A lease that a live worker can keep, judged by how long `declare` took."""
        return max(least, min(round(2 * self._slowness), self.patience // 8))

    # Things to do

    def subscribe(
        self,
        bus: Bus,
        topic: Topic[Any] | str,
        behaviour: Behaviour | None = None,
        *,
        group: str | None = GROUP,
        history: History | None = None,
        **options: Any,
    ) -> History:
        """Register a handler that records each run. A plain `def` behaviour runs in a thread."""
        log, worker = history or self.history(), next(self._numbers)

        async def in_loop(message: Message[bytes]) -> None:
            if not log.is_sentinel(message):
                with log.record(message, worker):
                    if behaviour and (pending := behaviour(message)):
                        await pending

        def in_thread(message: Message[bytes]) -> None:
            if behaviour and not log.is_sentinel(message):
                with log.record(message, worker):
                    behaviour(message)

        threaded = behaviour is not None and not inspect.iscoroutinefunction(behaviour)
        handler: Behaviour = in_thread if threaded else in_loop
        bus.subscribe(topic, group=group, **options)(handler)
        return log

    async def declare(self, topic: Topic[Any] | str, *groups: str) -> None:
        """Make groups exist, with no worker."""
        bus = self.bus()
        for group in groups or [GROUP]:
            bus.subscribe(topic, group=group)(_ignore)
        started = time.monotonic()
        async with bus:
            self._slowness = max(self._slowness, time.monotonic() - started)

    async def declared_topic(self, **options: Any) -> Topic[Any]:
        """A topic whose group exists, with no worker."""
        await self.declare(topic := self.topic(**options))
        return topic

    async def start(self, bus: Bus, groups: list[str] | None = None) -> Worker:
        """Run a bus's handlers until the worker is stopped or the case ends."""
        worker = Worker(bus, groups)
        self._workers.append(worker)
        await self.until(worker.started.is_set, "a bus to start")
        if worker.task.done():
            self._workers.remove(worker)
            await worker.task
        return worker

    async def work(
        self,
        topic: Topic[Any] | str,
        behaviour: Behaviour | None = None,
        *,
        grace: float | None = None,
        bus: Bus | None = None,
        **options: Any,
    ) -> tuple[Worker, History]:
        """Start a bus, by default a new one, with one subscription."""
        bus = bus or (self.bus() if grace is None else self.bus(grace=grace))
        history = self.subscribe(bus, topic, behaviour, **options)
        return await self.start(bus), history

    async def worked_topic(self, *behaviour: Any, **options: Any) -> tuple[Topic[Any], History]:
        """A topic, with a worker as from `work`. `ordered` and `partitions` are the topic's."""
        shape = {name: options.pop(name) for name in ("ordered", "partitions") if name in options}
        _, history = await self.work(topic := self.topic(**shape), *behaviour, **options)
        return topic, history

    async def spawn(
        self, topic: Topic[Any], history: History, role: str = "work", **options: Any
    ) -> Process:
        """Start another process. `child.py` has the roles, and what its handler does."""
        process = Process(history, next(self._numbers))
        self._processes.append(process)
        await process.start(
            role=role,
            url=self.url,
            settings=self.settings(),
            topic={"name": topic.name, "ordered": topic.ordered, "partitions": topic.partitions},
            subscription={"group": GROUP} | options,
        )
        return process

    async def send(self, topic: Topic[Any] | str, *ids: str, **fields: Any) -> list[str]:
        """Publish a message for each id, in one batch."""
        items = [Outgoing(id.encode(), id=id, **fields) for id in ids]
        return list(await self.client.publish_many(topic, items))

    async def close_client(self) -> None:
        """Close `client` for the rest of the case, which then cannot send, count or list."""
        await self._client_open.aclose()

    def block(self, condition: Callable[[], object]) -> None:
        """Hold a handler's thread until the condition is true, or the case is over."""
        while not (self.over or condition()):
            time.sleep(0.02)

    # Things to wait for

    async def until(
        self, condition: Callable[[], object], what: str | Callable[[], str], *, pause: float = 0.02
    ) -> None:
        """Wait for a condition, which may be async. `what` completes "waiting for ..."."""
        deadline, longest = time.monotonic() + self.patience, 5 * pause
        wanted: Callable[[], str] = (lambda: what) if isinstance(what, str) else what
        self._waits.append(wanted)  # A case may wait for several things at once.
        try:
            while True:
                check(not self.over, "The case was interrupted.")
                expired = time.monotonic() > deadline
                result = condition()
                if await result if inspect.isawaitable(result) else result:
                    return
                if expired:
                    raise Broken(f"Waited {self.patience:g} s for {wanted()}.{await self._state()}")
                await asyncio.sleep(pause)
                pause = min(pause * 1.3, longest)
        except UnibusError as error:
            error.add_note(f"Raised while waiting for {wanted()}.")
            raise
        finally:
            self._waits.remove(wanted)

    async def handled(self, history: History, ids: Iterable[str]) -> None:
        """Wait until each of these messages has succeeded."""
        wanted = set(ids)
        await self.until(
            lambda: wanted <= set(history.done),
            lambda: f"{show(sorted(wanted - set(history.done)), 120)} to be handled",
        )

    async def consume(self, topic: Topic[Any] | str, ids: Iterable[str], **options: Any) -> History:
        """Start a worker, and wait until it has handled these messages."""
        _, history = await self.work(topic, **options)
        await self.handled(history, ids)
        return history

    async def consume_only(self, topic: Topic[Any] | str, ids: list[str]) -> History:
        """The same, with the checks of `ran_only`."""
        _, history = await self.work(topic)
        await self.ran_only(topic, history, ids)
        return history

    async def warned(self, bus: Bus, text: str, what: str) -> None:
        """Wait until a warning of the bus's health has this text."""

        async def warns() -> bool:
            return text in " ".join((await bus.health()).warnings.values())

        await self.until(warns, what, pause=0.1)

    async def counted(
        self, topic: Topic[Any] | str, group: str = GROUP, **expected: int | range
    ) -> None:
        """Wait until each named count of `stats` is as expected, or is declared to be unknown."""
        stats, uncounted = Stats(), set(self.capabilities.uncounted)
        if isinstance(topic, Topic) and not topic.durable:
            uncounted.add("in_flight")  # Such messages need not be acknowledged.

        async def agree() -> bool:
            nonlocal stats
            stats = await self.client.stats(topic, group)
            for name in expected.keys() - uncounted:
                problem = f"The count {name} is None, and Capabilities.uncounted does not name it."
                check(getattr(stats, name) is not None, problem)
            return all(
                getattr(stats, name) in (None, *(count if isinstance(count, range) else [count]))
                for name, count in expected.items()
            )

        await self.until(agree, lambda: f"{expected} in group {group!r}: {stats}", pause=0.1)

    async def drained(self, topic: Topic[Any] | str, group: str = GROUP) -> None:
        await self.counted(topic, group, ready=0, in_flight=0, delayed=0)

    async def settle(
        self,
        topic: Topic[Any] | str,
        history: History,
        group: str = GROUP,
        after: Iterable[str] = (),
    ) -> None:
        """Wait until nothing more is on its way to a group, so that absence proves something.

        First the messages in `after` have to succeed.
        """
        await self.handled(history, after)
        await self.sentinel(topic, history)
        await self.drained(topic, group)

    async def ran_only(
        self, topic: Topic[Any] | str, history: History, ids: list[str], group: str = GROUP
    ) -> None:
        """These messages succeed, and the group runs each as often as listed, and no other."""
        await self.settle(topic, history, group, after=ids)
        same_items(history.ids, ids, f"The runs of group {group!r}")

    async def sentinel(self, topic: Topic[Any] | str, *histories: History) -> None:
        """Publish a message that handlers only note, and wait until they have."""
        id = f"{SENTINEL}{next(self._numbers)}"
        await self.client.publish(topic, b"", id=id, key=id)
        await self.until(
            lambda: all(id in history.sentinels for history in histories),
            "a message published last to arrive",
        )

    async def dead(
        self, topic: Topic[Any] | str, count: int, group: str = GROUP
    ) -> list[DeadLetter]:
        """Wait until a group has exactly this many dead letters, and return them."""
        entries: list[DeadLetter] = []

        async def listed() -> bool:
            entries[:] = await self.client.dead_letters(topic, group).list(limit=count + 10)
            return len(entries) == count

        def wanted() -> str:
            found = show([(e.id, e.error) for e in entries])
            return f"{count} dead letters; there are {len(entries)}: {found}"

        await self.until(listed, wanted, pause=0.2)
        return entries

    async def none_dead(self, topic: Topic[Any] | str, group: str = GROUP) -> None:
        entries = await self.client.dead_letters(topic, group).list()
        equal([(entry.id, entry.error) for entry in entries], [], "The dead letters")

    async def _state(self) -> str:
        lines = [f"Handlers saw {history}." for history in self._histories[:4]]
        lines += [str(process) for process in self._processes[-3:]]
        for worker in self._workers:
            if worker.task.done():
                if not worker.task.cancelled() and worker.task.exception():
                    lines.append(f"A worker ended with {worker.task.exception()!r}.")
            elif worker.started.is_set() and not (health := await worker.bus.health()).ok:
                lines.append(f"A worker is unhealthy: {health.reasons}.")
        return "".join(f"\n{line}" for line in lines)

    # The life of a case

    async def run(self, body: "Callable[[Harness], Awaitable[None]]") -> None:
        async with self._client_open:
            await self._client_open.enter_async_context(self.client)
            try:
                await self._within_deadline(body)
            except BaseException as error:
                for problem in await self._finish():
                    error.add_note(problem)
                raise
            if problems := await self._finish():
                raise Broken("\n".join(problems))

    async def _within_deadline(self, body: "Callable[[Harness], Awaitable[None]]") -> None:
        seconds = max(3 * self.patience, SHORTEST_DEADLINE)
        task = asyncio.ensure_future(body(self))
        try:
            await asyncio.wait([task], timeout=seconds)
            if not task.done():
                waits = " and ".join(wanted() for wanted in self._waits) or checks.awaited(task)
                raise Broken(f"The case had not ended after {seconds:g} s, waiting for {waits}.")
        except BaseException:
            # A broker may carry out a cancelled declaration after the clean-up has looked for it,
            # so the case first gets the chance to end by itself, at its next wait.
            self.over = True
            try:
                await asyncio.wait([task], timeout=self.patience / 4)
            finally:
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)
            raise
        check(not task.cancelled(), "A call to the bus raised CancelledError.")
        if error := task.exception():
            if not isinstance(error, Broken):
                error.add_note(f"Raised by {checks.raised_by(error)}.")
            raise error

    async def _finish(self) -> list[str]:
        """Clean up to the end, and only then pass on a cancellation that came meanwhile."""
        task = asyncio.create_task(self._clean_up())
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError as cancelled:
            for problem in await task:
                cancelled.add_note(problem)
            raise

    async def _clean_up(self) -> list[str]:
        self.over = True
        problems = []
        for process in self._processes:
            await process.kill()
        # Workers go first, or they would restore what is deleted.
        for worker in self._workers:
            worker.stopping.set()
        # One that is still declaring is not cancelled, for the same reason as the case itself.
        await asyncio.gather(*(wait_for(each.started, self.patience) for each in self._workers))
        if tasks := [worker.task for worker in self._workers]:
            for seconds in (1, max(self.patience, 10)):
                _, pending = await asyncio.wait(tasks, timeout=seconds)
                for task in pending:
                    task.cancel()
            if pending:
                problems.append(f"{len(pending)} workers did not stop, even when cancelled.")
            for task in tasks:
                if task.done() and not task.cancelled() and task.exception():
                    problems.append(f"A worker ended with {task.exception()!r}.")
        for namespace, topic in self._topics:
            bus = self.client if namespace == self.namespace else self.bus(namespace=namespace)
            try:
                async with asyncio.timeout(max(self.patience, 10)), bus:
                    await bus.delete_topic(topic)
            except Exception as error:
                problems.append(f"Topic {topic} is left in namespace {namespace}: {error!r}")
        self._folders.close()
        return problems


def throwaway(namespace: str) -> str:
    return f"{namespace}-{secrets.token_hex(5)}"


async def _ignore(body: bytes) -> None:
    """The handler of a group that is only declared."""


def numbered(prefix: str, count: int, start: int = 0) -> list[str]:
    return [f"{prefix}{number}" for number in range(start, start + count)]


async def hang(message: Message[bytes]) -> None:
    """A behaviour that never finishes."""
    await asyncio.Event().wait()


def held_by(gate: asyncio.Event) -> Behaviour:
    """A behaviour that finishes once the gate is open."""

    async def behaviour(message: Message[bytes]) -> None:
        await gate.wait()

    return behaviour


def hanging_on(id: str) -> Behaviour:
    async def behaviour(message: Message[bytes]) -> None:
        if message.id == id:
            await hang(message)

    return behaviour


def failing_if(
    condition: Callable[[Message[bytes]], object],
    error: str = "boom",
    kind: type[BaseException] = ValueError,
) -> Behaviour:
    async def behaviour(message: Message[bytes]) -> None:
        if condition(message):
            raise kind(error)

    return behaviour


def rejecting(ending: bytes = b"") -> Behaviour:
    """A behaviour that rejects the bodies with this ending, by default all."""
    return failing_if(lambda message: message.body.endswith(ending), "not wanted", Reject)


def failing(times: int = 1_000_000) -> Behaviour:
    """A behaviour that fails a message's first attempts."""
    return failing_if(lambda message: message.attempt <= times)
