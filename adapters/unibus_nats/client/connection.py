"""One connection to one server, used until it breaks, and pipelined requests over it."""

import asyncio
import itertools
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, Protocol, TypeAlias

import nats.errors
from nats.aio.msg import Msg

from unibus.driver import spawn, tls_failure, uninterrupted
from unibus.errors import AccessDenied, BrokerError, Busy, Disconnected, UnibusError, Unsupported
from unibus_nats import errors
from unibus_nats.client import internals
from unibus_nats.errors import Json
from unibus_nats.settings import NatsOptions

MIN_VERSION = (2, 12)
CONNECT_TIMEOUT = 3
UNCONFIRMED_BYTES = 2**20
# A request that meets an election gets no answer at all, so it is made again.
API_PATIENCE = (1.0, 2.0, 4.0)

Request: TypeAlias = tuple[str, bytes, dict[str, str] | None]
Answer: TypeAlias = Msg | UnibusError | None
Message: TypeAlias = Msg

CLIENT_ERRORS = (nats.errors.Error, OSError)

# The client gives the server's refusals only as text.
_VIOLATION = re.compile(r'permissions violation for (publish|subscription) to "(.*?)"', re.I)


class Listener(Protocol):
    def on_lost(self, error: UnibusError) -> None: ...

    def on_denied(self, subject: str) -> None: ...


def no_responders(answer: Msg) -> bool:
    return not answer.data and answer.headers is not None and answer.headers.get("Status") == "503"


class _Exchange:
    """Requests that share one future and one timer."""

    __slots__ = ("answers", "done", "missing", "requests", "timer")

    timer: asyncio.TimerHandle

    def __init__(self, requests: Sequence[Request]) -> None:
        self.requests = requests
        self.answers: list[Answer] = [None] * len(requests)
        self.missing = len(requests)
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def answer(self, index: int, answer: Answer) -> None:
        if self.answers[index] is None:
            self.answers[index] = answer
            self.missing -= 1
            if not self.missing and not self.done.done():
                self.done.set_result(None)

    def watch(self, patience: float, missing_before: int | None = None) -> None:
        """Give up after `patience` seconds in which no answer came."""
        if self.missing != missing_before:
            loop = self.done.get_loop()
            self.timer = loop.call_later(patience, self.watch, patience, self.missing)
        elif not self.done.done():
            self.done.set_result(None)


class Connection:
    """Never reconnects: once `failure` is set, every call raises it."""

    def __init__(self, address: str, who: str, options: NatsOptions) -> None:
        self.address, self.who = address, who
        self.api = f"$JS.{options.domain}.API" if options.domain else "$JS.API"
        self.failure: UnibusError | None = None
        self.listeners: set[Listener] = set()
        self.max_payload = 0
        self._options = options
        self._client = internals.QuickClient()
        self._connecting: asyncio.Task[None] | None = None
        self._lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._inbox = ""
        self._unconfirmed = 0
        self._numbers = itertools.count()
        self._exchanges: dict[str, _Exchange] = {}

    async def open(self, login: dict[str, Any]) -> None:
        """However this ends, `close` must follow."""
        client = self._client
        connect = client.connect(
            f"nats://{self.address}",
            name="unibus",
            allow_reconnect=False,
            connect_timeout=CONNECT_TIMEOUT,
            error_cb=self._on_error,
            closed_cb=self._on_closed,
            inbox_prefix=self._options.inbox_prefix,
            # With either limit, a call may wait for the socket, and then swallows a cancellation.
            pending_size=0,
            flusher_queue_size=0,
            **login,
        )
        # In a task of its own, since the client can swallow a cancellation while it connects.
        connecting = self._connecting = spawn(connect)
        self._tasks.add(connecting)
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                await asyncio.wait([connecting])
                if connecting.cancelled():
                    raise ConnectionAbortedError("the bus has closed")
                connecting.result()
                # A task's end is the only sign of a close that failed halfway.
                for task in internals.tasks_of(client):
                    task.add_done_callback(self._on_task_end)
                if not client.is_connected:
                    raise ConnectionResetError("the server hung up")
                self._require_version()
                self._inbox = self.new_inbox()
                await self.subscribe(f"{self._inbox}*.*", self._on_answer)
                await self.flush()
        except CLIENT_ERRORS as error:
            # In TLS 1.3 the server objects after the handshake, and its reset can overtake that.
            uncertified = not self._options.tls_cert and internals.wants_certificate(client)
            if uncertified and isinstance(error, ConnectionError):
                raise AccessDenied(
                    f"NATS at {self.address} wants a client certificate. Give tls_cert and tls_key."
                ) from None
            raise of_connecting(error, self.address, self.who) from None
        self.max_payload = min(client.max_payload, self._options.max_payload or client.max_payload)

    def _require_version(self) -> None:
        version = self._client.connected_server_version
        if (version.major, version.minor) < MIN_VERSION:
            raise Unsupported(
                f"NATS at {self.address} is version {version.major}.{version.minor}. Retries use "
                "message schedules, so unibus needs 2.12 or later."
            )

    async def close(self) -> None:
        self._broken(None)
        await uninterrupted(self._close())

    async def _close(self) -> None:
        if self._connecting is not None:
            await self._end({self._connecting})
            await asyncio.sleep(0)  # Sentry's wrapper warns of a task that never began.
        with suppress(Exception):
            async with asyncio.timeout(0.5):
                await self._client.close()
        internals.abort_socket(self._client)
        await self._end(self._tasks | internals.tasks_of(self._client))
        await asyncio.sleep(0)  # An aborted socket is closed in the loop's next turn.

    def new_inbox(self) -> str:
        """A prefix for reply subjects, with its final dot."""
        return f"{self._client.new_inbox()}."

    async def subscribe(
        self, subject: str, callback: Callable[[Msg], Awaitable[None]], queue: str = ""
    ) -> Callable[[], Awaitable[None]]:
        """Return the function that unsubscribes, which never raises."""
        self.require()
        try:
            # Over its limit the client drops messages. What is asked for is bounded already.
            subscription = await self._client.subscribe(
                subject, queue, cb=callback, pending_bytes_limit=2**62
            )
        except CLIENT_ERRORS as error:
            raise self._broken(error) from None
        tasks = internals.tasks_of(subscription)
        self._tasks |= tasks

        async def unsubscribe() -> None:
            with suppress(*CLIENT_ERRORS):
                await subscription.unsubscribe()
            await self._end(tasks)

        return unsubscribe

    async def publish(self, subjects: Sequence[str], body: bytes, reply: str = "") -> None:
        """Queue a message for each subject. Does not wait, even for the socket."""
        self.require()
        publish = self._client.publish
        try:
            for subject in subjects:
                await publish(subject, body, reply)
        except CLIENT_ERRORS as error:
            raise self._broken(error) from None

    async def emit(self, messages: Sequence[Request]) -> None:
        """Publish with no confirmation, but never run far ahead of the server."""
        self.require()
        try:
            for subject, body, headers in messages:
                await self._client.publish(subject, body, "", headers)
                self._unconfirmed += len(body) + 512
        except CLIENT_ERRORS as error:
            raise self._broken(error) from None
        if self._unconfirmed > UNCONFIRMED_BYTES:
            await self.ping()
            self._unconfirmed = 0

    async def ping(self) -> None:
        self.require()
        # The client leaves a ping waiting when its connection breaks.
        pong = spawn(self._client.flush(timeout=3600))
        self._tasks.add(pong)
        try:
            await asyncio.wait([pong, self._lost], return_when=asyncio.FIRST_COMPLETED)
            self.require()
            pong.result()
        except CLIENT_ERRORS as error:
            raise self._broken(error) from None
        finally:
            await self._end({pong})

    async def flush(self) -> None:
        """Return once the server has read everything that was queued."""
        # The client writes a ping ahead of what it has queued, so one proves nothing about that.
        await self.ping()
        await self.ping()

    async def exchange(self, requests: Sequence[Request], patience: float) -> list[Answer]:
        """Send all requests at once. None stands for an answer that did not come in time."""
        self.require()
        if not requests:
            return []
        reply = f"{self._inbox}{next(self._numbers)}"
        exchange = self._exchanges[reply] = _Exchange(requests)
        exchange.watch(patience)
        publish = self._client.publish
        try:
            for index, (subject, body, headers) in enumerate(requests):
                await publish(subject, body, f"{reply}.{index}", headers)
            await exchange.done
        except CLIENT_ERRORS as error:
            raise self._broken(error) from None
        finally:
            exchange.timer.cancel()
            del self._exchanges[reply]
        return exchange.answers

    async def request(self, requests: Sequence[Request], patience: float) -> list[Msg | None]:
        """As `exchange`, but an error is raised, and None also stands for nobody listening."""
        answers = await self.exchange(requests, patience)
        if error := next((a for a in answers if isinstance(a, UnibusError)), None):
            raise error
        return [a if isinstance(a, Msg) and not no_responders(a) else None for a in answers]

    async def call(self, path: str, body: Json | None = None) -> Json:
        return (await self.calls([(path, body)]))[0]

    async def calls(self, calls: Sequence[tuple[str, Json | None]]) -> list[Json]:
        """Make JetStream API calls that are safe to repeat. An answer may hold an error."""
        requests: dict[int, Request] = {
            index: (f"{self.api}.{path}", json.dumps(body).encode() if body else b"", None)
            for index, (path, body) in enumerate(calls)
        }
        results: dict[int, Json] = {}
        for patience in API_PATIENCE:
            answers = await self.exchange(list(requests.values()), patience)
            for index, answer in zip(list(requests), answers, strict=True):
                if isinstance(answer, UnibusError):
                    raise answer
                if answer is None:
                    continue
                if no_responders(answer):
                    raise Busy(
                        f"JetStream does not answer on NATS at {self.address}. Check that it is "
                        "enabled (nats-server -js), and the option domain."
                    )
                results[index] = json.loads(answer.data)
                del requests[index]
            if not requests:
                return [results[index] for index in range(len(calls))]
        subject = next(iter(requests.values()))[0]
        raise BrokerError(f"NATS at {self.address} did not answer {subject}. Is there a leader?")

    def require(self) -> None:
        if self.failure is not None:
            # A new object each time, or its traceback would grow for as long as the outage lasts.
            raise type(self.failure)(*self.failure.args)

    async def _on_answer(self, message: Msg) -> None:
        reply, _, index = message.subject.rpartition(".")
        if (exchange := self._exchanges.get(reply)) is not None:
            exchange.answer(int(index), message)

    async def _on_error(self, error: Exception) -> None:
        if asyncio.current_task() is self._connecting:
            # Otherwise the client tries the same host again and again.
            raise error
        if (forbidden := violation(error)) is None:
            return
        action, subject = forbidden
        if action == "subscription" and subject.startswith(self._options.inbox_prefix.lower()):
            self._fail(errors.denied(self.who, "subscribe", f"{self._options.inbox_prefix}.>"))
            return
        for exchange in self._exchanges.values():
            for index, (asked, _, _) in enumerate(exchange.requests):
                if asked.lower() == subject:
                    exchange.answer(index, errors.denied(self.who, "publish", asked))
        for listener in list(self.listeners):
            listener.on_denied(subject)

    async def _on_closed(self) -> None:
        self._broken(self._client.last_error)

    async def _end(self, tasks: set[asyncio.Task[Any]]) -> None:
        await internals.end(tasks)
        self._tasks -= tasks

    def _on_task_end(self, task: asyncio.Task[Any]) -> None:
        error = None if task.cancelled() else task.exception()
        self._broken(self._client.last_error or error)

    def _broken(self, cause: BaseException | None) -> Disconnected:
        reason = f": {cause}" if cause and str(cause) else "."
        text = f"The connection to NATS at {self.address} is closed{reason}"
        self._fail(Disconnected(text))
        return Disconnected(text)

    def _fail(self, error: UnibusError) -> None:
        if self.failure is not None:
            return
        self.failure = error
        self._lost.set_result(None)
        for exchange in self._exchanges.values():
            for index in range(len(exchange.answers)):
                exchange.answer(index, type(error)(*error.args))
        for listener in list(self.listeners):
            listener.on_lost(error)


def of_connecting(error: Exception, address: str, who: str) -> UnibusError:
    where = f"NATS at {address}"
    text = str(error).lower()
    if denied := tls_failure(error, where):
        return denied
    if isinstance(error, nats.errors.SecureConnWantedError):
        return AccessDenied(f"{where} does not offer TLS, which the options ask for.")
    if "authorization violation" in text or re.search("authentication (expired|revoked)", text):
        return AccessDenied(f"{where} rejected {who}. Check the credentials.")
    return Disconnected(f"Cannot connect to {where}: {str(error) or 'no answer'}")


def violation(error: Exception) -> tuple[str, str] | None:
    """The action and the subject that the server forbade, both in lower case."""
    match = _VIOLATION.search(str(error))
    return (match[1].lower(), match[2].lower()) if match else None
