"""The boto3 clients: credentials, requests off the event loop, and what they say about health."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import boto3
import botocore.config
from botocore.exceptions import UnknownRegionError

from unibus.driver import AccessDenied, Busy, Disconnected, NotFound
from unibus_sqs.errors import BadCredentials, ServerFault, translate
from unibus_sqs.settings import SqsOptions
from unibus_sqs.threads import Threads
from unibus_sqs.wire import Json

T = TypeVar("T")

CONNECT_SECONDS = 3
ANSWER_SECONDS = 4
RELOAD_SECONDS = 1


async def together(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Await all, and only then raise the first error, so that no call is left without an owner."""
    pending = list(calls)
    if len(pending) == 1:
        return [await pending[0]]
    results: list[T] = []
    for result in await asyncio.gather(*pending, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


class Aws:
    """SQS and SNS in one region and account."""

    def __init__(self, region: str, options: SqsOptions) -> None:
        self.region = region
        self.options = options
        self.account = options.account or ""
        self.threads = Threads(self._drop_connections)
        self._partition = "aws"
        self._clients: dict[str, Any] = {}
        self._access_key = ""
        self._loading = threading.Lock()
        self._loaded_at = -math.inf
        self._answered_at = -math.inf
        self._in_doubt: set[str] = set()

    def arn(self, service: str, name: str) -> str:
        return f"arn:{self._partition}:{service}:{self.region}:{self.account}:{name}"

    async def open(self) -> None:
        if self.threads.closed:
            self.threads.closed = False
            self._in_doubt.add("sqs")
        if not self._clients:
            await self.threads.run(self._load)
        if not self.account:
            self.account = (await self._promptly("sts", "get_caller_identity"))["Account"]
        await self.check()

    async def check(self) -> None:
        """Make no request while an idle group's polls, or any other requests, are answered."""
        if time.monotonic() - self._answered_at > self.options.poll_wait + 2:
            self._in_doubt.add("sqs")
        # Asking for what does not exist needs no permission: a refusal is an answer too.
        name = "unibus-health-check"
        try:
            with suppress(NotFound):
                if "sqs" in self._in_doubt:
                    await self._promptly("sqs", "get_queue_url", QueueName=name)
            with suppress(NotFound):
                if "sns" in self._in_doubt:
                    arn = self.arn("sns", name)
                    await self._promptly("sns", "get_topic_attributes", TopicArn=arn)
        except BadCredentials:
            raise
        except AccessDenied:
            pass

    async def sqs(self, operation: str, **params: Any) -> Json:
        return await self._call("sqs", operation, params)

    async def sns(self, operation: str, **params: Any) -> Json:
        return await self._call("sns", operation, params)

    async def persist(self, attempt: Callable[[], Awaitable[T]], until: float) -> T:
        """Repeat a call through passing faults. A lease does not depend on any connection."""
        pause = 0.05
        while True:
            try:
                return await attempt()
            except (Busy, Disconnected, ServerFault):
                if self.threads.closed or time.monotonic() + pause > until:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, 1)

    def request(self, service: str, operation: str, params: Json) -> Json:
        """Make one request. Blocks."""
        try:
            try:
                return self._request(service, operation, params)
            except BadCredentials:
                # boto3 renews credentials that state an expiry. This finds the rest, such as a
                # credentials file that something else keeps fresh.
                self._load()
                return self._request(service, operation, params)
        except (BadCredentials, Disconnected, ServerFault):
            self._in_doubt.add(service)
            raise

    def _request(self, service: str, operation: str, params: Json) -> Json:
        try:
            response: Json = getattr(self._clients[service], operation)(**params)
        except Exception as cause:
            names = ("QueueUrl", "QueueName", "TopicArn", "Name")
            target = next((f" {params[name]}" for name in names if name in params), "")
            error = translate(cause, f"{service.upper()} {operation}{target}", self._access_key)
            if not isinstance(error, BadCredentials | Disconnected | ServerFault):
                self._answered(service)
            raise error from None
        self._answered(service)
        return response

    def _answered(self, service: str) -> None:
        self._in_doubt.discard(service)
        self._answered_at = time.monotonic()

    async def _call(self, service: str, operation: str, params: Json) -> Json:
        try:
            return await self.threads.run(partial(self.request, service, operation, params))
        except asyncio.CancelledError:
            self._in_doubt.add(service)
            raise

    async def _promptly(self, service: str, operation: str, **params: Any) -> Json:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await self._call(service, operation, params)
        except TimeoutError:
            where = self._clients[service].meta.endpoint_url
            raise Disconnected(f"{where} did not answer within {ANSWER_SECONDS} s.") from None

    def _load(self) -> None:
        """Look up the credentials and make the clients, unless that has just been done. Blocks."""
        with self._loading:
            if time.monotonic() - self._loaded_at < RELOAD_SECONDS:
                return
            try:
                self._clients = self._new_clients()
            except Exception as cause:
                raise translate(cause, "Setting up the AWS clients", self._access_key) from None
            self._loaded_at = time.monotonic()

    def _new_clients(self) -> dict[str, Any]:
        options = self.options
        options.ssl_context()  # Only for its clear errors: boto3 reads the files itself.
        session: Any = boto3.Session(region_name=self.region, profile_name=options.profile)
        with suppress(UnknownRegionError):
            self._partition = session.get_partition_for_region(self.region)
        if credentials := session.get_credentials():
            self._access_key = credentials.access_key
        certificate: Any = options.tls_cert and str(options.tls_cert)
        config = botocore.config.Config(
            connect_timeout=CONNECT_SECONDS,
            read_timeout=options.poll_wait + ANSWER_SECONDS,
            # A hidden retry would outlast the core's deadline and blur "refused" with "unknown".
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=512,
            parameter_validation=False,
            tcp_keepalive=True,
            client_cert=(certificate, str(options.tls_key)) if options.tls_key else certificate,
        )
        verify = str(options.tls_ca) if options.tls_ca else None
        return {
            service: session.client(
                service, endpoint_url=options.endpoint, verify=verify, config=config
            )
            for service in ("sqs", "sns", "sts")
            if service != "sts" or not self.account
        }

    def _drop_connections(self) -> None:
        for client in self._clients.values():
            client.close()
