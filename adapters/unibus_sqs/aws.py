"""Requests to SQS and SNS, and what their outcomes say about health."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from unibus.driver import AccessDenied, BrokerError, Disconnected, NotFound
from unibus_sqs.clients import Clients
from unibus_sqs.errors import BadCredentials, ServerFault
from unibus_sqs.settings import SqsOptions
from unibus_sqs.wire import Json

T = TypeVar("T")

ANSWER_SECONDS = 4

_TARGETS = ("QueueUrl", "QueueName", "TopicArn", "Name")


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


class Aws(Clients):
    """SQS and SNS in one region and account."""

    def __init__(self, region: str, options: SqsOptions) -> None:
        services = ("sqs", "sns") if options.account else ("sqs", "sns", "sts")
        super().__init__(services, region, options, options.poll_wait + ANSWER_SECONDS)
        self.region = region
        self.options = options
        self.account = options.account or ""
        self._answered_at = -math.inf
        self._in_doubt: set[str] = set()

    def arn(self, service: str, name: str) -> str:
        return f"arn:{self.partition}:{service}:{self.region}:{self.account}:{name}"

    async def open(self) -> None:
        if self.threads.closed:
            self._in_doubt.add("sqs")
        await self.start()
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

    def request(self, service: str, operation: str, params: Json) -> Json:
        """Make one request. Blocks."""
        target = next((f" {params[name]}" for name in _TARGETS if name in params), "")
        what = f"{service.upper()} {operation}{target}"
        try:
            response: Json = self.use(service, lambda c: getattr(c, operation)(**params), what)
        except (BadCredentials, Disconnected, ServerFault):
            self._in_doubt.add(service)
            raise
        except BrokerError:
            self._answered(service)
            raise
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
            where = self.endpoint(service)
            raise Disconnected(f"{where} did not answer within {ANSWER_SECONDS} s.") from None
