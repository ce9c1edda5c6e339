"""Finding the user's bus, or making one from the settings, and running a command on it."""

import asyncio
import contextlib
import functools
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import typer

from unibus import Bus, Topic, UnibusError
from unibus._admin import operations
from unibus._admin.application import Application, Group
from unibus._engine.process import on_signals
from unibus._util.logs import traceback_of
from unibus._util.validators import checked_name
from unibus.cli.options import Namespace, Url, joined, option
from unibus.cli.output import CommandError, err

T = TypeVar("T")

INTERRUPTED = 130


@dataclass
class Target:
    """The options by which a command finds its broker."""

    app: str | None = option("--app APP", "Take the settings from this bus, as MODULE:NAME.")
    url: Url = None
    namespace: Namespace = None

    @functools.cached_property
    def application(self) -> Application:
        """Without --app, one that has no handlers."""
        if self.app is None:
            return Application(Bus(joined(self.url), namespace=self.namespace))
        return load(self.app, self.url, self.namespace)

    @functools.cached_property
    def bus(self) -> Bus:
        """A bus without handlers, so that opening it declares nothing."""
        return self.application.bare_bus() if self.app else self.application.bus

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """As `run_async`, with the bus open meanwhile."""

        async def main() -> T:
            async with self.bus:
                return await work()

        return run_async(main())

    def groups(self, topic: str | None, group: str | None) -> list[Group]:
        """The groups that a command line names."""
        name = None if topic is None else checked_name(topic, "topic")
        if name is not None and group is not None:
            return [(name, checked_name(group, "group"))]
        if self.app is None:
            from unibus._admin.groups import group_names  # A worker need not import it.

            return self.run(lambda: group_names(self.bus, name))
        if not (groups := [each for each in self.application.groups if name in (None, each[0])]):
            raise CommandError(f"{self.app} has no groups{f' on {topic!r}' if topic else ''}.")
        return groups


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """Run to the end. SIGINT and SIGTERM cancel the work, and end the command once it has left."""

    async def main() -> T:
        task = asyncio.ensure_future(work)
        with on_signals(task.cancel):
            return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise typer.Exit(INTERRUPTED) from None


def load(reference: str, url: Url, namespace: str | None) -> Application:
    """As `find`, but what the module prints stays out of the data on standard output."""
    with contextlib.redirect_stdout(sys.stderr):
        return find(reference, url, namespace)


def find(
    reference: str, url: Url, namespace: str | None, report: Callable[[str], None] = err
) -> Application:
    """Import MODULE:NAME from the current folder. `url` and `namespace` win over its own.

    NAME is a bus, or a function that returns one. `report` gets the traceback if either fails.
    """
    export_settings(url, namespace)
    where, colon, name = reference.strip().removesuffix("()").rpartition(":")
    if not colon:
        where, name = name, "bus"
    if not where or not all(part.isidentifier() for part in name.split(".")):
        raise CommandError(
            f"Name the application as MODULE:NAME, such as app:bus, not {reference!r}."
        )
    module = import_module(where, report)
    try:
        found = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        raise CommandError(f'The module "{where}" has no "{name}". {_buses(module)}') from None
    if inspect.isroutine(found) or isinstance(found, functools.partial):
        found = _call_factory(f"{where}:{name}", found, report)
    if not isinstance(found, Bus):
        kind = type(found).__name__
        raise CommandError(f"{where}:{name} is a {kind}, not a Bus. {_buses(module)}")
    operations(found).reconfigure(url=joined(url), namespace=namespace)
    return Application(found, module.__name__, _topics(module))


def _call_factory(name: str, factory: Callable[..., object], report: Callable[[str], None]) -> Bus:
    if inspect.iscoroutinefunction(factory):
        raise CommandError(
            f"{name} is async, and a factory is a plain function. Await in the bus's lifespan."
        )
    try:
        inspect.signature(factory).bind()
    except (TypeError, ValueError):
        raise CommandError(f"{name} needs arguments, and a factory is called with none.") from None
    with _users_code(report):
        bus = factory()
    if not isinstance(bus, Bus):
        raise CommandError(f"{name} returned a {type(bus).__name__}, not a Bus.")
    return bus


def export_settings(url: Url, namespace: str | None) -> None:
    """Before the import, for a bus that requires a URL and for any other that the module makes."""
    for variable, value in (("UNIBUS_URL", joined(url)), ("UNIBUS_NAMESPACE", namespace)):
        if value is not None:
            os.environ[variable] = value


def _topics(module: ModuleType) -> list[Topic[Any]]:
    """Those named in a module, or in one that it imports."""
    values = list(vars(module).values())
    values += [v for m in values if type(m) is ModuleType for v in vars(m).values()]
    # Not isinstance, which would wake lazy proxies.
    return [value for value in values if issubclass(type(value), Topic)]


def _module_name(where: str) -> str:
    """The name to import, given that or a file's path. Makes it importable."""
    folder = Path.cwd()
    if where.endswith(".py") or "/" in where or os.sep in where:
        path = Path(os.path.abspath(where.removesuffix(".py")))
        root = path.parent
        while (root / "__init__.py").exists() and root != root.parent:
            root = root.parent
        sys.path.insert(0, str(root))
        where = ".".join(path.relative_to(root).parts)
    if str(folder) not in sys.path[:2]:
        sys.path.insert(0, str(folder))
    if not all(where.split(".")):
        raise CommandError(f"{where!r} is not the name of a module. Write it like shop.app:bus.")
    return where


def import_module(where: str, report: Callable[[str], None] = err) -> ModuleType:
    """Import a module of the user's, given its name or its file's path."""
    name = _module_name(where)
    with _users_code(report, name):
        return importlib.import_module(name)


@contextlib.contextmanager
def _users_code(report: Callable[[str], None], module: str = "") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            raise CommandError(
                f'There is no module "{module}" in {Path.cwd()} or among the installed packages.'
            ) from None
        theirs = [f for f in traceback.extract_tb(error.__traceback__) if not _is_ours(f.filename)]
        if isinstance(error, UnibusError) and theirs:
            last = theirs[-1]
            raise CommandError(f"{last.filename}, line {last.lineno}: {error}") from None
        report(traceback_of(error).rstrip())
        raise typer.Exit(1) from None


def _is_ours(filename: str) -> bool:
    return filename.startswith("<") or Path(filename).is_relative_to(Path(__file__).parents[1])


def _buses(module: ModuleType) -> str:
    names = [name for name, value in vars(module).items() if issubclass(type(value), Bus)]
    if names:
        return f"Did you mean {module.__name__}:{names[0]}?"
    return f"There is no Bus in {getattr(module, '__file__', None) or module.__name__}."
