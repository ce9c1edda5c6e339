"""The boto3 clients, their credentials, their threads, and what they may log and trace."""

import asyncio
import contextvars
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

import boto3
import botocore.config
import botocore.session
from botocore.exceptions import UnknownRegionError
from opentelemetry import context

from unibus.driver import BrokerError, Busy, Disconnected, Header, filter_client_logs
from unibus.driver.tasks import DaemonExecutor, Tasks, cancel_and_wait
from unibus_sqs.client.errors import BadCredentials, ServerFault, translate
from unibus_sqs.settings import AwsOptions

T = TypeVar("T")

Endpoint = tuple[str, str | None]
"""A service and a region."""

CONNECT_SECONDS = 3
RELOAD_SECONDS = 1
CLOSE_SECONDS = 1
IDLE_SECONDS = 60
QUIET_SECONDS = 60
FIRST_PAUSE = 0.05
THREAD_NAME = "unibus-sqs"

_warned_at: dict[str, float] = {}
# OpenTelemetry's instrumentation of botocore would make a trace of every poll, and overwrite
# `traceparent` in each entry of a batch with one span of its own. This key keeps it away.
_UNTRACED = context.set_value("suppress_instrumentation", True, context.Context())
# Every session shares this one's data files, since parsing them is most of a client's cost.
_data = cache(botocore.session.get_session)


@cache
def partition_of(region: str) -> str:
    """The second word of a region's ARNs. Reads botocore's data files, and makes no request."""
    try:
        return _data().get_partition_for_region(region)
    except UnknownRegionError:
        return "aws"


class Clients:
    """boto3 blocks, so each call has a thread, and no ack ever waits behind a poll."""

    def __init__(self, region: str | None, options: AwsOptions, read_timeout: float) -> None:
        self.closed = True
        self._region, self._options, self._read_timeout = region, options, read_timeout
        self._requests = self._polls = DaemonExecutor(THREAD_NAME)
        self._answers: dict[Future[Any], asyncio.Future[Any]] = {}
        self._tasks = Tasks()
        self._clients: dict[Endpoint, Any] = {}
        self._session: Any = None
        self._access_key = ""
        self._loading = threading.Lock()  # A session, unlike a client, is not thread-safe.
        self._loaded_at = -math.inf

    async def start(self, services: Sequence[str]) -> None:
        """Get ready, for the first time or after `close`. Other clients are made on first use."""
        if self.closed:
            self.closed = False
            self._requests = DaemonExecutor(THREAD_NAME, idle=IDLE_SECONDS)
            self._polls = DaemonExecutor(THREAD_NAME, idle=IDLE_SECONDS)
        if not self._clients:
            filter_client_logs("botocore", _keep)
            filter_client_logs("urllib3", _keep)
            await self.run(partial(self._prepare, services))

    async def close(self) -> None:
        """Fail the calls in progress, and wait a moment for their threads.

        boto3 cannot call a request off, so the thread of one that is not answered ends later.
        """
        self.closed, requests = True, self._requests
        for executor in (self._polls, requests):
            executor.shutdown(wait=False)
        for answer in self._answers.copy().values():
            if not answer.done():
                answer.set_exception(Disconnected("The connection to AWS was closed."))
        await cancel_and_wait(self._tasks)
        until = time.monotonic() + CLOSE_SECONDS
        while requests.busy and time.monotonic() < until:
            await asyncio.sleep(0.01)
        for executor in (self._polls, requests):
            executor.shutdown(wait=not executor.busy)
        self._drop_connections_if_done()

    def run(self, function: Callable[[], T], *, is_poll: bool = False) -> asyncio.Future[T]:
        """Start a call, also after `close`. Cancelling the future leaves the call running."""
        answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if self.closed:
            executor = DaemonExecutor(THREAD_NAME, idle=0)
        else:
            executor = self._polls if is_poll else self._requests
        (untraced := contextvars.Context()).run(context.attach, _UNTRACED)
        call = executor.submit(untraced.run, function)
        self._answers[call] = answer
        call.add_done_callback(self._finished)
        return answer

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that `close` ends, if its owner has not."""
        task = self._tasks.spawn(coroutine)
        # An owner that was cancelled has no use for the error.
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return task

    async def persist(self, attempt: Callable[[], Awaitable[T]], until: float) -> T:
        """Repeat a call through passing faults."""
        pause = FIRST_PAUSE
        while True:
            try:
                return await attempt()
            except (Busy, Disconnected) as error:
                if self.closed or time.monotonic() + pause > until:
                    # AWS answers, so nothing else would report a fault that lasts.
                    if isinstance(error, ServerFault) and pause > FIRST_PAUSE:
                        raise BrokerError(str(error)) from None
                    raise
                await asyncio.sleep(pause)
                if self.closed:
                    raise
            pause = min(2 * pause, 1)

    def address(self, endpoint: Endpoint) -> str:
        client = self._clients.get(endpoint)
        return str(client.meta.endpoint_url) if client else endpoint[0].upper()

    def use(self, endpoint: Endpoint, call: Callable[[Any], T], what: str) -> T:
        """Call a client. `what` names the call in errors. Blocks."""
        try:
            return self._use(endpoint, call, what)
        except BadCredentials:
            # boto3 renews credentials that state an expiry. This finds the rest, such as a
            # credentials file that something else keeps fresh.
            with self._loading:
                if time.monotonic() - self._loaded_at >= RELOAD_SECONDS:
                    self._session, self._clients = None, {}
            return self._use(endpoint, call, what)

    def _use(self, endpoint: Endpoint, call: Callable[[Any], T], what: str) -> T:
        client = self._client(endpoint)
        try:
            return call(client)
        except Exception as cause:
            raise translate(cause, what, self._access_key) from None

    def _prepare(self, services: Sequence[str]) -> None:
        if self._region:
            partition_of(self._region)
        for service in services:
            self._client((service, self._region))

    def _client(self, endpoint: Endpoint) -> Any:
        endpoint = endpoint[0], endpoint[1] or self._region
        if client := self._clients.get(endpoint):
            return client
        with self._loading:
            try:
                if endpoint not in self._clients:
                    self._clients[endpoint] = self._new_client(*endpoint)
            except Exception as cause:
                raise translate(cause, "Setting up the AWS clients", self._access_key) from None
            return self._clients[endpoint]

    def _new_client(self, service: str, region: str | None) -> Any:
        options = self._options
        if self._session is None:
            options.ssl_context()  # Only for its clear errors: boto3 reads the files itself.
            session = boto3.Session(region_name=self._region, profile_name=options.profile)
            session._session.register_component("data_loader", _data().get_component("data_loader"))
            if credentials := session.get_credentials():
                self._access_key = credentials.access_key
            self._session, self._loaded_at = session, time.monotonic()
        certificate: Any = options.tls_cert and str(options.tls_cert)
        config = botocore.config.Config(
            connect_timeout=CONNECT_SECONDS,
            read_timeout=self._read_timeout,
            # A hidden retry would outlast the core's deadline and blur "refused" with "unknown".
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=512,
            parameter_validation=False,
            tcp_keepalive=True,
            client_cert=(certificate, str(options.tls_key)) if options.tls_key else certificate,
        )
        verify = str(options.tls_ca) if options.tls_ca else None
        client = self._session.client(
            service, region, endpoint_url=options.endpoint, verify=verify, config=config
        )
        client.meta.events.register_last("before-sign.sqs.SendMessageBatch", _end_chain)
        return client

    def _finished(self, call: Future[Any]) -> None:
        answer = self._answers.pop(call)
        self._drop_connections_if_done()
        with suppress(RuntimeError):  # The loop has closed.
            answer.get_loop().call_soon_threadsafe(_pass_on, call, answer)

    def _drop_connections_if_done(self) -> None:
        if self.closed and not self._answers:
            for client in self._clients.copy().values():
                client.close()


def _pass_on(call: Future[T], answer: asyncio.Future[T]) -> None:
    if answer.done():
        return
    if error := call.exception():
        answer.set_exception(error)
    else:
        answer.set_result(call.result())


def _keep(record: logging.LogRecord) -> bool:
    """At DEBUG botocore quotes signed requests and STS's answers. At WARNING it speaks up on every
    request while a credential refresh or a certificate check fails. It has no setting for either.
    """
    if threading.current_thread().name != THREAD_NAME:
        return True
    if logging.getLogger("botocore").level == logging.DEBUG:  # Asked for by name.
        return True
    quiet_until = _warned_at.get(record.name, -math.inf) + QUIET_SECONDS
    if record.levelno < logging.WARNING or time.monotonic() < quiet_until:
        return False
    _warned_at[record.name] = time.monotonic()
    record.exc_info = None  # It holds whatever a credential process printed.
    return True


def _end_chain(request: Any, **_: object) -> None:
    """Lambda drops a chain of about 16 invocations, which a long delay or some retries make."""
    if Header.NOT_BEFORE.encode() in request.body:
        del request.headers["X-Amzn-Trace-Id"]  # In Lambda, botocore adds it to every request.
