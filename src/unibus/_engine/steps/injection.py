"""Making what handlers depend on, and closing it again."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from unibus._api.depends import Dependency, Depends, Needs, body_of, dependency, name_of
from unibus._api.message import Message
from unibus._engine.steps.django import check_connections
from unibus.driver import DaemonExecutor, uninterrupted

Provider = Callable[..., Any]


class Injector:
    """One running bus's dependencies: those of the scope "bus", and a `Scope` for each call."""

    def __init__(self, bus: object, overrides: Mapping[Provider, Provider]) -> None:
        self.bus = bus
        self._overrides = overrides
        self._read = functools.cache(lambda depends: dependency(depends, {}))
        self._spare_threads: list[DaemonExecutor] = []
        self.shared = Scope(self, None)

    @contextlib.asynccontextmanager
    async def started(self, handlers: Iterable[Needs]) -> AsyncIterator[None]:
        try:
            async with self.shared:
                await self.prepare(handlers)
                yield
        finally:
            for thread in self._spare_threads:
                thread.shutdown(wait=not thread.busy)

    async def prepare(self, handlers: Iterable[Needs]) -> None:
        """Make whatever has the scope "bus" now, so that a failure stops the start."""
        for needs in handlers:
            for need in self._lasting(needs):
                await self.shared.value(need)

    def effective(self, need: Dependency) -> Dependency:
        """A dependency, or what a test has put in its place."""
        if need.key not in self._overrides:
            return need
        return self._read(Depends(self._overrides[need.provider], need.scope))  # type: ignore[arg-type]

    def take_thread(self) -> DaemonExecutor:
        if self._spare_threads:
            return self._spare_threads.pop()
        return DaemonExecutor("unibus dependencies", limit=1)

    def return_thread(self, thread: DaemonExecutor) -> None:
        # One that a handler still occupies must not be given to another.
        occupied = thread.busy
        thread.submit(check_connections, probe=False)
        if occupied:
            thread.shutdown(wait=False)
        else:
            self._spare_threads.append(thread)

    def _lasting(self, needs: Needs) -> Iterator[Dependency]:
        for need in needs.values():
            if isinstance(need, Dependency):
                lasts = need.scope == "bus"
                yield from [need] if lasts else self._lasting(self.effective(need).needs)


class Scope:
    """Each provider runs once in it. Generators are closed when it ends, the last one first.

    Its plain providers share one thread with a plain handler, since things such as a SQLite
    connection belong to the thread that made them.
    """

    def __init__(self, injector: Injector, message: Callable[[], Message[Any]] | None) -> None:
        self.thread: DaemonExecutor | None = None
        self._injector = injector
        self._message = message
        self._values: dict[Hashable, Any] = {}
        self._exits = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Scope:
        return self

    async def __aexit__(self, *exception: Any) -> None:
        try:
            await self._exits.__aexit__(*exception)
        finally:
            if self.thread is not None:
                self._injector.return_thread(self.thread)

    async def arguments(self, needs: Needs) -> dict[str, Any]:
        values = {}
        for name, need in needs.items():
            if isinstance(need, Dependency):
                scope = self._injector.shared if need.scope == "bus" else self
                values[name] = await scope.value(need)
            elif need == "message" and self._message is not None:
                values[name] = self._message()
            else:
                values[name] = self._injector.bus
        return values

    async def value(self, need: Dependency) -> Any:
        if need.key not in self._values:
            used = self._injector.effective(need)
            made = await self._make(used.provider, await self.arguments(used.needs))
            self._values[need.key] = made
        return self._values[need.key]

    async def _make(self, provider: Provider, arguments: dict[str, Any]) -> Any:
        # Looking through decorators, since a generator may be a context manager already.
        body, call = body_of(provider), functools.partial(provider, **arguments)
        if inspect.iscoroutinefunction(provider) or inspect.iscoroutinefunction(body):
            return await made if inspect.isawaitable(made := call()) else made
        if inspect.isasyncgenfunction(body):
            if inspect.isasyncgen(made := call()):
                made = contextlib.asynccontextmanager(lambda steps: steps)(made)
            return await self._enter(provider, made.__aenter__, made.__aexit__)
        context = contextvars.copy_context()
        in_thread = functools.partial(self._in_thread, context)
        if inspect.isgeneratorfunction(body):
            if inspect.isgenerator(made := call()):
                made = contextlib.contextmanager(lambda steps: steps)(made)
            enter = functools.partial(in_thread, made.__enter__)
            leave = functools.partial(in_thread, made.__exit__)
            # A thread cannot be cancelled, so what it opens must be on the stack before this ends.
            value = await uninterrupted(self._enter(provider, enter, leave))
        else:
            value = await in_thread(call)
        # What it has set, the handler sees, as after an async provider.
        for variable, setting in context.items():
            variable.set(setting)
        return await value if inspect.iscoroutine(value) else value

    async def _enter(self, provider: Provider, enter: Provider, leave: Provider) -> Any:
        async def close(*exception: Any) -> bool:
            with _naming(provider):
                await leave(*exception)
            # A generator that catches the handler's exception has not made it a success.
            return False

        with _naming(provider):
            value = await enter()
        self._exits.push_async_exit(close)
        return value

    async def _in_thread(self, context: contextvars.Context, *call: Any) -> Any:
        if self.thread is None:
            self.thread = self._injector.take_thread()
            self.thread.submit(check_connections, probe=True)
        # Shielded, or a call that waits behind a running handler would be dropped.
        future = asyncio.wrap_future(self.thread.submit(context.run, run_plain, *call))
        result, error = await asyncio.shield(future)
        if error is not None:
            raise error
        return result


@contextlib.contextmanager
def _naming(provider: Provider) -> Iterator[None]:
    """Python's own error does not say which generator failed to yield, or to stop."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("generator didn't"):
            raise
        raise RuntimeError(f"The dependency {name_of(provider)} must yield once: {error}") from None


def run_plain(function: Callable[..., Any], *arguments: Any) -> tuple[Any, BaseException | None]:
    # Returned, not raised: a future cannot carry StopIteration, and it converts some others.
    try:
        return function(*arguments), None
    except BaseException as error:
        return None, error
