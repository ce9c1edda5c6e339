"""Requests to SQS and SNS, and what their outcomes say about health."""

import asyncio
import math
import time
from contextlib import suppress
from functools import partial
from typing import Any

from unibus.driver import AccessDenied, BrokerError, Disconnected, NotFound, first_reachable
from unibus_sqs.client.session import Clients, Endpoint, partition_of
from unibus_sqs.errors import BadCredentials, ServerFault
from unibus_sqs.settings import SqsOptions
from unibus_sqs.wire import Json

ANSWER_SECONDS = 4

ACCOUNT = "${AWS::AccountId}"
"""Stands for the account in a plan, which is made without asking AWS."""

_TARGETS = ("QueueUrl", "QueueName", "TopicArn", "Name")


class Aws(Clients):
    """SQS and SNS for one account. Resources are in its region, unless they were bound."""

    def __init__(self, region: str, options: SqsOptions, prefix: str) -> None:
        super().__init__(region, options, options.poll_wait + ANSWER_SECONDS)
        self.region = region
        self.options = options
        self.account = options.account
        # Outside the namespace each check would be a denied call, and those set off alarms.
        self._nothing = f"{prefix}health-check"
        self._latest: Endpoint | None = None
        self._answered_at = -math.inf
        self._reached: set[Endpoint] = set()
        self._in_doubt: set[Endpoint] = set()

    def arn(
        self, service: str, name: str, region: str | None = None, account: str | None = None
    ) -> str:
        """Call `identify` first, unless this is for a plan."""
        region, account = region or self.region, account or self.account or ACCOUNT
        return f"arn:{partition_of(self.region)}:{service}:{region}:{account}:{name}"

    async def identify(self) -> None:
        if self.account is None:
            caller = await self._promptly(("sts", self.region), "get_caller_identity")
            self.account = caller["Account"]

    async def open(self, queue_region: str | None) -> None:
        """With the region of a topic that is a queue, ask no other service: it may be absent."""
        if self.closed:
            self._answered_at = -math.inf
        await self.start(["sqs"] if queue_region else ["sqs", "sns"] if self.account else ["sts"])
        if self._latest is None:
            if queue_region:
                await self._ask(("sqs", queue_region))
            elif self.account is None:
                await self.identify()
            else:
                either: list[Endpoint] = [("sqs", self.region), ("sns", self.region)]
                await first_reachable(either, self._ask)
        await self.check()

    async def check(self) -> None:
        """Ask only services that are in use, and none while other requests are answered."""
        # A network may reach only one service. A stray call to the other must not stop that one.
        unsure = self._in_doubt & self._reached if self._reached else self._in_doubt.copy()
        if self._latest and time.monotonic() - self._answered_at > self.options.poll_wait + 2:
            unsure.add(self._latest)
        for endpoint in unsure:
            await self._ask(endpoint)

    async def _ask(self, endpoint: Endpoint) -> None:
        # Asking for what does not exist needs no permission: a refusal is an answer too.
        service, region = endpoint
        try:
            with suppress(NotFound):
                if service == "sqs":
                    await self._promptly(endpoint, "get_queue_url", QueueName=self._nothing)
                elif service == "sns":
                    arn = self.arn("sns", self._nothing, region, self.account or "0" * 12)
                    await self._promptly(endpoint, "get_topic_attributes", TopicArn=arn)
                else:
                    await self._promptly(endpoint, "get_caller_identity")
        except BadCredentials:
            raise
        except AccessDenied:
            pass

    async def sqs(self, operation: str, region: str | None = None, **params: Any) -> Json:
        return await self._call(("sqs", region or self.region), operation, params)

    async def sqs_url(self, region: str) -> str:
        """Where SQS is in a region. Makes no request."""
        find = partial(self.use, ("sqs", region), lambda client: client.meta.endpoint_url, "SQS")
        return str(await self.run(find)).rstrip("/")

    async def sns(self, operation: str, **params: Any) -> Json:
        arn = params.get("TopicArn") or params.get("SubscriptionArn")
        region = arn.split(":")[3] if arn else self.region
        return await self._call(("sns", region), operation, params)

    def request(self, endpoint: Endpoint, operation: str, params: Json) -> Json:
        """Make one request. Blocks."""
        target = next((f" {params[name]}" for name in _TARGETS if name in params), "")
        what = f"{endpoint[0].upper()} {operation}{target}"
        try:
            response: Json = self.use(endpoint, lambda c: getattr(c, operation)(**params), what)
        except (BadCredentials, Disconnected, ServerFault):
            self._in_doubt.add(endpoint)
            raise
        except BrokerError:
            self._answered(endpoint)
            raise
        self._answered(endpoint)
        return response

    def _answered(self, endpoint: Endpoint) -> None:
        self._in_doubt.discard(endpoint)
        if endpoint[0] != "sts":
            self._reached.add(endpoint)
        elif self._reached:
            return
        self._latest, self._answered_at = endpoint, time.monotonic()

    async def _call(self, endpoint: Endpoint, operation: str, params: Json) -> Json:
        try:
            return await self.run(partial(self.request, endpoint, operation, params))
        except asyncio.CancelledError:
            self._in_doubt.add(endpoint)
            raise

    async def _promptly(self, endpoint: Endpoint, operation: str, **params: Any) -> Json:
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                return await self._call(endpoint, operation, params)
        except TimeoutError:
            where = self.address(endpoint)
            raise Disconnected(f"{where} did not answer within {ANSWER_SECONDS} s.") from None
