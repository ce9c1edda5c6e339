"""`unibus publish`: send one message, or a file of them."""

import asyncio
import contextlib
import io
import itertools
import os
import re
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import pydantic_core
import typer

from unibus import AccessDenied, Bus, InvalidMessage, NotFound, Outgoing, PublishManyError, Topic
from unibus._admin import operations
from unibus._api.message import Relayed
from unibus._api.topic import encode, from_json
from unibus._codec import JSON, JsonBytes, explain, wire
from unibus._codec.labels import is_json
from unibus._util.files import BadText, read_text
from unibus._util.text import counted
from unibus._util.validators import seconds
from unibus.cli.application import Target, run_async
from unibus.cli.options import Json, TopicName, opened, option
from unibus.cli.output import CommandError, err, report
from unibus.driver.tasks import DaemonExecutor

_BATCH = 500


def publish(
    target: Target,
    topic: TopicName,
    payload: Annotated[str | None, typer.Argument(metavar="[JSON]", help="One message.")] = None,
    file: str | None = option("--file -f FILE", "JSON Lines; - is standard input."),
    key: str | None = option("--key KEY", "The key of every message."),
    key_field: str | None = option("FIELD", "Take each key from this field, such as order.id."),
    id: str | None = option("--id ID", "The id of a single message."),
    header: list[str] | None = option("--header -H NAME=VALUE", "A header. Repeatable."),
    route: str | None = option("--route ROUTE", "What groups can filter by."),
    delay: str | None = option("TIME", "Handle it no sooner, such as 10m."),
    slot: str | None = option("--slot SLOT", "Replace this slot's message."),
    max_wait: str | None = option("TIME", "The longest that a slot is put off."),
    ttl: str | None = option("TIME", "Skip it if it has waited longer than this."),
    priority: int | None = option("N", "Higher goes first.", min=0, max=9),
    event: str | None = option("--type TYPE", "The event, such as order.paid."),
    as_json: Json = False,
) -> None:
    """Publish one JSON value, or each line of a file."""
    if (payload is None) == (file is None):
        raise CommandError("Give either a JSON value or --file. For standard input, use --file -.")
    if key is not None and key_field is not None:
        raise CommandError("Give either --key or --key-field.")
    if id is not None and file is not None:
        raise CommandError("--id names one message, so it cannot go with --file.")
    options: dict[str, Any] = {
        "id": id,
        "headers": _headers(header or ()),
        "route": route,
        "delay": None if delay is None else seconds(delay, "--delay", zero=True),
        "ttl": None if ttl is None else seconds(ttl, "--ttl"),
        "slot": slot,
        "max_wait": None if max_wait is None else seconds(max_wait, "--max-wait"),
        "priority": priority,
        "type": event,
    }
    bus = target.bus
    # A fault in the options is reported as such, and not as one in the first line.
    operations(bus).check_options(topic, key=key, **options)
    form = _Form(topic, target.application.topics.get(topic), key, key_field, options)
    if payload is not None:
        sent_id = run_async(_publish_one(bus, form, payload))
        report(as_json, {"topic": topic, "id": sent_id}, sent_id)
    elif file is not None:
        with opened(file) as descriptor:
            sent = run_async(_Upload(bus, form).send(descriptor))
        text = f"Sent {counted(sent, 'message')} to {topic}."
        report(as_json, {"topic": topic, "sent": sent}, text)


@dataclass(frozen=True)
class _Form:
    """What the command line says about every message."""

    topic: str
    defined: Topic[Any] | None
    """The topic as the application of --app has it."""
    key: str | None
    key_field: str | None
    options: dict[str, Any]

    def fill(self, text: str) -> Outgoing[Any]:
        body, value = parsed(text)
        key = self.key if self.key_field is None else _key(value, self.key_field)
        event, data = wire.unwrapped({}, body, len(body))
        item: Relayed[Any] = Relayed(JsonBytes(data), key=key, **self.options)
        if event:
            item.id, item.type = item.id or event[wire.ID], item.type or event[wire.TYPE]
            item.key = event.get(wire.KEY) if key is None else key
            item.headers = wire.user_headers(event) | item.headers
            carried = wire.SOURCE, wire.TIME, *wire.TRACE
            item.metadata = {name: event[name] for name in carried if name in event}
        if not is_json(label := event.get(wire.CONTENT_TYPE, "" if event else JSON)):
            item.metadata = {**item.metadata, wire.CONTENT_TYPE: label}
        elif self.defined is not None:
            self._apply(self.defined, item)
        return item

    @staticmethod
    def _apply(topic: Topic[Any], item: Outgoing[Any]) -> None:
        """Make the payload that the application would publish."""
        try:
            payload = from_json(topic, item.payload, item.type)
            if topic.codec or topic.model not in (None, Any, bytes):
                item.payload = payload
            elif item.key is None:  # The text goes as it is, with every digit of its numbers.
                item.key = encode(Topic(topic.name, key=topic.key), payload, None, None, {})[2]
        except ValueError as error:
            raise BadLine(f"was refused. {explain(error)}") from None

    async def prepare(self, bus: Bus, first: Outgoing[Any]) -> None:
        """Refuse what the topic cannot take, before anything is sent."""
        try:
            found = await operations(bus).topic(self.topic)
        except AccessDenied:
            return  # The publish itself tells whether the rights are enough.
        except NotFound:
            if operations(bus).settings.provision:
                return
            raise
        if found.ordered and first.key is None and not getattr(self.defined, "key", None):
            raise CommandError(f'"{self.topic}" is ordered, so it needs --key or --key-field.')


def _headers(pairs: Sequence[str]) -> dict[str, str]:
    headers = {}
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not equals:
            raise CommandError(f"Write a header as NAME=VALUE, not {pair!r}.")
        if name in headers:
            raise CommandError(f"The header {name!r} is given twice, and can have one value.")
        headers[name] = value
    return headers


def _key(value: Any, field: str) -> str:
    for name in [field] if isinstance(value, Mapping) and field in value else field.split("."):
        if not isinstance(value, Mapping) or name not in value:
            raise BadLine(f'has no field "{field}" to take the key from.')
        value = value[name]
    if type(value) not in (str, int):
        raise BadLine(f'has a field "{field}" that is neither text nor a whole number.')
    return str(value)


async def _publish_one(bus: Bus, form: _Form, text: str) -> str:
    try:
        item = form.fill(trimmed(text))
    except BadLine as error:
        raise CommandError(f"The payload {error}") from None
    async with bus:
        await form.prepare(bus, item)
        try:
            return (await bus.publish_many(form.defined or form.topic, [item]))[0]
        except PublishManyError as error:
            raise error.errors[0] or error from None


@dataclass
class _Upload:
    """Sends a file's lines. One batch is confirmed before the next begins, which keeps order."""

    _bus: Bus
    _form: _Form
    sent: int = 0
    _unconfirmed: int = 0

    async def send(self, descriptor: int) -> int:
        try:
            async with self._bus:
                limit = operations(self._bus).largest_body()
                with _progress(descriptor, self) as advance:
                    async for lines in read_lines(descriptor, limit, advance):
                        for start in range(0, len(lines), _BATCH):
                            await self._send_lines(lines[start : start + _BATCH])
        except BadLine as error:
            sent = f"the {counted(self.sent, 'message')} before it, and nothing after"
            summary = f"Sent {sent if self.sent else '0 messages'}."
            raise CommandError(f"Line {error.number} {error}\n{summary}") from None
        except OSError as error:
            sent = counted(self.sent, "message")
            raise CommandError(f"Cannot read on: {error.strerror}. Sent {sent}.") from None
        except asyncio.CancelledError:
            maybe = f", and perhaps up to {self._unconfirmed} more" if self._unconfirmed else ""
            err(f"Interrupted. Sent {counted(self.sent, 'message')}{maybe}.")
            raise
        return self.sent

    async def _send_lines(self, lines: Sequence[tuple[int, str]]) -> None:
        items, fault = [], None
        for number, text in lines:
            try:
                items.append(self._form.fill(text))
            except BadLine as error:
                fault = BadLine(str(error), number)
                break
        if items and not self.sent:
            await self._form.prepare(self._bus, items[0])
        while items:
            self._unconfirmed = len(items)
            try:
                await self._bus.publish_many(self._form.defined or self._form.topic, items)
                break
            except PublishManyError as error:
                invalid = [i for i, e in enumerate(error.errors) if isinstance(e, InvalidMessage)]
                if not invalid:
                    raise self._failure(lines, error) from None
                # None of the batch went out, so the lines before the bad one are sent again.
                first = invalid[0]
                fault = BadLine(f"was refused. {error.errors[first]}", lines[first][0])
                del items[first:]
        self.sent, self._unconfirmed = self.sent + len(items), 0
        if fault is not None:
            raise fault

    def _failure(self, lines: Sequence[tuple[int, str]], error: PublishManyError) -> CommandError:
        first = next(index for index, fault in enumerate(error.errors) if fault)
        number, last = lines[first][0], lines[len(error.errors) - 1][0]
        return CommandError(
            f"Line {number} was not confirmed. {error.errors[first]}\n"
            f"Sent the {counted(self.sent + first, 'message')} before it. Of lines {number} to "
            f"{last}, {len(error.accepted) - first} are stored and {len(error.unknown)} may be; "
            "no later line was sent."
        )


@contextlib.contextmanager
def _progress(descriptor: int, upload: _Upload) -> Iterator[Callable[[int], object]]:
    """A bar on standard error, if that is a terminal. Yields what to call with the bytes read."""
    if not sys.stderr.isatty() or os.isatty(descriptor):
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = "{task.fields[upload].sent:,} sent", BarColumn(), DownloadColumn()
    console = Console(stderr=True)
    with Progress(
        *columns, TimeRemainingColumn(), console=console, transient=True, redirect_stdout=False
    ) as progress:
        task = progress.add_task("", total=os.fstat(descriptor).st_size or None, upload=upload)
        yield lambda size: progress.advance(task, size)


# Not the loop's executor, whose threads are joined at exit: a silent pipe would outlast Ctrl-C.
_READER = DaemonExecutor("unibus-read", idle=1.0)
# A byte-order mark can also begin a later line, where files were joined.
_PADDING = re.compile(r"\A[\s\ufeff]+")
_ONE_A_LINE = " A message is one whole value, and in a file one line (jq -c writes that)."


class BadLine(Exception):
    """Why some text cannot be sent, as the rest of a sentence that begins with "Line N"."""

    def __init__(self, reason: str, number: int = 0) -> None:
        super().__init__(reason)
        self.number = number


def trimmed(text: str) -> str:
    return _PADDING.sub("", text).rstrip()


def parsed(text: str) -> tuple[bytes, Any]:
    """The bytes to send and their value, by the parser that workers use."""
    try:
        body = text.encode()
    except UnicodeEncodeError as error:
        at = error.start + 1
        raise BadLine(f"is not valid UTF-8 at character {at}. Save the text as UTF-8.") from None
    try:
        return body, pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        reason = str(error).replace("at line 1 column", "at column")
    try:
        pydantic_core.from_json(body)
    except ValueError:
        if reason.startswith("recursion limit"):
            raise BadLine("is nested too deeply for a worker to parse.") from None
        hint = _ONE_A_LINE if reason.startswith(("EOF", "trailing characters")) else ""
        raise BadLine(f"is not JSON: {reason}.{hint}") from None
    raise BadLine("has NaN or Infinity, which JSON does not allow. Write null or a string.")


async def read_lines(
    descriptor: int, longest: int, advance: Callable[[int], object]
) -> AsyncIterator[list[tuple[int, str]]]:
    """Yield the numbered lines that each read completes, trimmed, and without the blank ones."""
    # Not strict, so that bad bytes fail on their own line and not on the first of their read.
    pieces = itertools.chain(read_text(descriptor, strict=False, advance=advance), ["\n"])
    number, unfinished = 1, io.StringIO()
    try:
        while (text := await asyncio.wrap_future(_READER.submit(next, pieces, None))) is not None:
            if number == 1 and text.startswith("\x1f\udc8b"):
                raise BadLine("is gzip data. Unpack the file, or pipe it through zcat.", 1)
            *whole, rest = text.split("\n")
            if whole:
                whole[0], unfinished = unfinished.getvalue() + whole[0], io.StringIO()
            unfinished.write(rest)
            yield [(n, line) for n, line in enumerate(map(trimmed, whole), number) if line]
            number += len(whole)
            if unfinished.tell() > longest:
                raise BadLine(f"is too large: it is over the limit of {longest} bytes.", number)
    except BadText as error:
        raise BadLine(f"or a later one {error}", number) from None
