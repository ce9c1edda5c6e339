"""Making what handlers depend on, and closing it again."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from unibus._api.depends import Dependency, Depends, Needs, dependency, name_of
from unibus._engine.steps.attempt import Call
from unibus._engine.steps.threads import Threads, UnitOfWork
from unibus.driver import uninterrupted

Provider = Callable[..., Any]
_as_manager = contextlib.contextmanager(lambda steps: steps)
_as_async_manager = contextlib.asynccontextmanager(lambda steps: steps)


class Injector:
    """One running bus's dependencies: those of the scope "bus", and a `Scope` for each call."""

    def __init__(self, bus: object, overrides: Mapping[Provider, Provider]) -> None:
        self.bus = bus
        self._overrides = overrides
        self._read = functools.cache(lambda depends: dependency(depends, {}))
        self._threads = Threads("unibus dependencies")
        self.shared = Scope(self, self._threads, None)

    @contextlib.asynccontextmanager
    async def started(self, handlers: Iterable[Needs]) -> AsyncIterator[None]:
        try:
            async with self.shared:
                await self.prepare(handlers)
                yield
        finally:
            self._threads.shutdown(wait=not self._threads.busy)

    async def prepare(self, handlers: Iterable[Needs]) -> None:
        """Make whatever has the scope "bus" now, so that a failure stops the start."""
        for needs in handlers:
            for need in needs.values():
                if isinstance(need, Dependency) and need.scope == "bus":
                    await self.shared.make({"": need})
                elif isinstance(need, Dependency):
                    await self.prepare([self.effective(need).needs])

    def effective(self, need: Dependency) -> Dependency:
        """A dependency, or what a test has put in its place."""
        if need.key not in self._overrides:
            return need
        other = Depends(self._overrides[need.provider], need.scope)  # type: ignore[arg-type]
        return replace(self._read(other), key=need.key)


class Scope(UnitOfWork):
    """Each provider runs once in it. Generators are closed when it ends, the last one first.

    Its plain providers share one thread with a plain handler, since things such as a SQLite
    connection belong to the thread that made them.
    """

    def __init__(self, injector: Injector, threads: Threads, call: Call | None) -> None:
        super().__init__(threads)
        self._injector, self._call = injector, call
        self._values: dict[Hashable, Any] = {}
        self._coroutines: dict[Hashable, Any] = {}
        """From providers that only looked plain."""
        self._context: Mapping[contextvars.ContextVar[Any], Any] = {}
        self._exits: contextlib.AsyncExitStack | None = None
        self._plain_exits: contextlib.ExitStack | None = None
        """The plain generators since the latest async one, which one hop can close."""

    async def __aenter__(self) -> Scope:
        return self

    async def __aexit__(self, *exception: Any) -> None:
        try:
            if self._exits or self._plain_exits:
                await self._all_exits().__aexit__(*exception)
        finally:
            self.end()

    def arguments(self, needs: Needs) -> dict[str, Any]:
        values = {}
        for name, need in needs.items():
            if isinstance(need, Dependency):
                values[name] = self._home(need)._values[need.key]
            elif need == "message" and self._call is not None:
                values[name] = self._call.messages()[0]
            else:
                values[name] = self._injector.bus
        return values

    async def make(self, needs: Needs, *, until_plain: bool = False) -> None:
        while (need := self._next(needs)) and not (until_plain and self._is_plain(need)):
            await self._home(need)._make(need)

    def make_plain(self, needs: Needs) -> bool:
        """In the thread: make providers until one needs the loop. True if none does."""
        while (need := self._next(needs)) and self._is_plain(need):
            self._make_plain(need)
        return need is None

    def close_plain(self, error: BaseException | None) -> None:
        """In the thread: close generators until one needs the loop."""
        if not self._exits:
            self.end()
        try:
            if exits := self._plain_exits:
                exits.__exit__(*(type(error), error, error.__traceback__) if error else (None,) * 3)
        finally:
            self._plain_exits = None

    def adopt_context(self) -> None:
        """What a plain provider has set, its caller sees, as after an async one."""
        for variable, setting in self._context.items():
            variable.set(setting)

    def _home(self, need: Dependency) -> Scope:
        return self._injector.shared if need.scope == "bus" else self

    def _next(self, needs: Needs) -> Dependency | None:
        for need in needs.values():
            if isinstance(need, Dependency) and need.key not in self._home(need)._values:
                return self._next((used := self._injector.effective(need)).needs) or used
        return None

    def _is_plain(self, need: Dependency) -> bool:
        return not (need.is_async or need.scope == "bus" or need.key in self._coroutines)

    async def _make(self, need: Dependency) -> None:
        if need.key in self._coroutines:
            self._values[need.key] = await self._coroutines.pop(need.key)
        elif not need.is_async:
            making = self.start(self._make_plain, need).get()
            # A thread cannot be cancelled, so what it opens must be on the stack before this ends.
            await (uninterrupted(making) if need.yields else making)
            self.adopt_context()
        else:
            self._values[need.key] = await self._make_async(need)

    async def _make_async(self, need: Dependency) -> Any:
        made = need.provider(**self.arguments(need.needs))
        if not need.yields:
            return await made if inspect.isawaitable(made) else made
        made = _as_async_manager(made) if inspect.isasyncgen(made) else made

        async def close(*exception: Any) -> None:
            with _naming(need.provider):
                await made.__aexit__(*exception)

        with _naming(need.provider):
            value = await made.__aenter__()
        self._all_exits().push_async_exit(close)
        return value

    def _make_plain(self, need: Dependency) -> None:
        context = contextvars.copy_context()
        value = made = context.run(need.provider, **self.arguments(need.needs))
        if need.yields:
            made = _as_manager(made) if inspect.isgenerator(made) else made

            def close(*exception: Any) -> None:
                with _naming(need.provider):
                    context.run(made.__exit__, *exception)

            with _naming(need.provider):
                value = context.run(made.__enter__)
            self._plain_exits = exits = self._plain_exits or contextlib.ExitStack()
            exits.push(close)
        (self._coroutines if inspect.iscoroutine(value) else self._values)[need.key] = value
        self._context = context.copy()
        self.adopt_context()

    def _all_exits(self) -> contextlib.AsyncExitStack:
        """No exit returns true: a generator that catches an error has not made it a success."""
        self._exits = self._exits or contextlib.AsyncExitStack()
        plain, self._plain_exits = self._plain_exits, None
        if plain is not None:
            self._exits.push_async_exit(lambda *error: self.start(plain.__exit__, *error).get())
        return self._exits


@contextlib.contextmanager
def _naming(provider: Provider) -> Iterator[None]:
    """Python's own error does not say which generator failed to yield, or to stop."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("generator didn't"):
            raise
        raise RuntimeError(f"The dependency {name_of(provider)} must yield once: {error}") from None
