"""Requests to SQS and SNS, singly and in batches, and what their outcomes say about health."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from unibus.driver import Envelope, UnibusError, first_reachable, gather_all
from unibus.errors import AccessDenied, BrokerError, Disconnected, NotFound, PublishRefused
from unibus_sqs import wire
from unibus_sqs.client.errors import BadCredentials, Invalid, ServerFault, entry_error
from unibus_sqs.client.session import Clients, Endpoint, partition_of
from unibus_sqs.limits import BATCH, QUEUE_BYTES
from unibus_sqs.names import FIFO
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
            if service == "sqs":
                await self._promptly(endpoint, "get_queue_url", QueueName=self._nothing)
            elif service == "sns":
                arn = self.arn("sns", self._nothing, region, self.account or "0" * 12)
                await self._promptly(endpoint, "get_topic_attributes", TopicArn=arn)
            else:
                await self._promptly(endpoint, "get_caller_identity")
        except BadCredentials:
            raise
        except (NotFound, AccessDenied):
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

    async def pages(self, call: Callable[..., Awaitable[Json]], field: str) -> list[Any]:
        """The entries of every page of a listing."""
        found = list((page := await call()).get(field, ()))
        while token := page.get("NextToken"):
            found += (page := await call(NextToken=token)).get(field, ())
        return found

    def request(self, endpoint: Endpoint, operation: str, **params: Any) -> Json:
        """Make one request. Blocks."""
        target = next((f" {params[name]}" for name in _TARGETS if name in params), "")
        what = f"{endpoint[0].upper()} {operation}{target}"
        try:
            response: Json = self.use(endpoint, lambda c: getattr(c, operation)(**params), what)
        except (BadCredentials, Disconnected):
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
            return await self.run(partial(self.request, endpoint, operation, **params))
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


READY = "ApproximateNumberOfMessages"
HIDDEN = "ApproximateNumberOfMessagesNotVisible"
DELAYED = "ApproximateNumberOfMessagesDelayed"

_FIFO_FIELDS = ["MessageGroupId", "MessageDeduplicationId"]
_SYSTEM_ATTRIBUTES = ["ApproximateReceiveCount", "SentTimestamp", *_FIFO_FIELDS]
_MOVE_SECONDS = 10

Results = list[UnibusError | None]


class Queue:
    """`patience` is for how many seconds a call rides out throttling and broken connections."""

    def __init__(self, aws: Aws, url: str, region: str | None = None) -> None:
        self.aws = aws
        self.url = url
        self.name = url.rpartition("/")[2]
        self.fifo = url.endswith(FIFO)
        self._region = region or aws.region
        self._request = partial(aws.request, ("sqs", self._region), QueueUrl=url)

    async def call(self, operation: str, **params: Any) -> Json:
        return await self.aws.sqs(operation, self._region, QueueUrl=self.url, **params)

    async def attributes(self, *names: str) -> dict[str, str]:
        response = await self.call("get_queue_attributes", AttributeNames=list(names))
        return dict(response.get("Attributes", {}))

    async def counts(self) -> dict[str, int]:
        found = await self.attributes(READY, HIDDEN, DELAYED)
        return {name: int(found[name]) for name in (READY, HIDDEN, DELAYED)}

    async def set(self, **attributes: str) -> None:
        await self.call("set_queue_attributes", Attributes=attributes)

    async def policy(self) -> str | None:
        return (await self.attributes("Policy")).get("Policy")

    async def size(self) -> int:
        return sum((await self.counts()).values())

    async def send(self, batch: Sequence[Envelope], now: float, by_key: bool = False) -> Results:
        return await _send(
            lambda entries: self.call("send_message_batch", Entries=entries),
            [wire.encode(e, to_topic=False, now=now, fifo=self.fifo, by_key=by_key) for e in batch],
            QUEUE_BYTES,
            self.url,
        )

    async def move(self, targets: Sequence["Queue"], wait: int) -> int:
        """Move one poll's messages, as they are, to each of the targets. Returns how many."""
        if messages := await self.aws.run(partial(self.poll, BATCH, wait, _MOVE_SECONDS)):
            await gather_all(target._copy(messages) for target in targets)
            await self.delete([message["ReceiptHandle"] for message in messages], _MOVE_SECONDS)
        return len(messages)

    async def _copy(self, messages: Sequence[Json]) -> None:
        # One by one: ten need not fit in a request, and of a batch a later one may succeed alone.
        for message in messages:
            attributes = {
                name: {key: value for key, value in attribute.items() if "List" not in key}
                for name, attribute in message.get("MessageAttributes", {}).items()
            }
            fifo = {key: message["Attributes"][key] for key in _FIFO_FIELDS if self.fifo}
            body = message["Body"]
            await self.call("send_message", MessageBody=body, MessageAttributes=attributes, **fifo)

    def poll(self, count: int, wait: int, hide: int) -> list[Json]:
        """Receive messages. Blocks."""
        response = self._request(
            "receive_message",
            MaxNumberOfMessages=count,
            WaitTimeSeconds=wait,
            VisibilityTimeout=hide,
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=_SYSTEM_ATTRIBUTES,
        )
        return list(response.get("Messages", ()))

    def hand_back(self, messages: Sequence[Json]) -> None:
        """Show one poll's messages again. Blocks. If it fails, their timeout does the same."""
        after = self.release_delay(len(messages))
        self._try("change_message_visibility_batch", messages, VisibilityTimeout=after)

    def discard(self, messages: Sequence[Json]) -> None:
        """Delete messages of one poll. Blocks. If it fails, a later poll gets them again."""
        self._try("delete_message_batch", messages)

    def release_delay(self, count: int) -> int:
        """The visibility timeout with which to hand back so many messages of one FIFO group.

        A batch is applied entry by entry, and the first that shows opens the group to a waiting
        poll. With a timeout they all run out together.
        """
        return int(self.fifo and count > 1)

    def _try(self, operation: str, messages: Sequence[Json], **fields: Any) -> None:
        entries = [
            {"Id": str(index), "ReceiptHandle": message["ReceiptHandle"], **fields}
            for index, message in enumerate(messages)
        ]
        if entries:
            with suppress(UnibusError):
                self._request(operation, Entries=entries)

    async def delete(self, receipts: Sequence[str], patience: float) -> list[int]:
        """Delete messages. Returns the indices of those that are no longer ours."""
        entries = [{"ReceiptHandle": receipt} for receipt in receipts]
        return await self._settle("delete_message_batch", entries, patience)

    async def hide(self, receipts: Sequence[tuple[str, int]], patience: float) -> list[int]:
        """Hide each for so many seconds from now. Returns the indices of those no longer ours."""
        entries = [{"ReceiptHandle": each, "VisibilityTimeout": wait} for each, wait in receipts]
        return await self._settle("change_message_visibility_batch", entries, patience)

    async def _settle(self, operation: str, entries: Sequence[Json], patience: float) -> list[int]:
        until = time.monotonic() + patience
        refused: list[int] = []

        async def attempt(left: dict[str, Json]) -> None:
            try:
                # One request on a dead connection must not use up the whole lease.
                async with asyncio.timeout(ANSWER_SECONDS):
                    batch = [{"Id": id, **entry} for id, entry in left.items()]
                    response = await self.call(operation, Entries=batch)
            except TimeoutError:
                raise Disconnected(f"SQS {operation} {self.url}: no answer.") from None
            for entry in response.get("Successful", ()):
                del left[entry["Id"]]
            passing = None
            for entry in response.get("Failed", ()):
                error = entry_error(entry, f"SQS {operation} {self.url}")
                if isinstance(error, Invalid):
                    del left[entry["Id"]]
                    refused.append(int(entry["Id"]))
                else:
                    passing = error
            if passing:
                raise passing

        numbered = [(str(index), entry) for index, entry in enumerate(entries)]
        batches = (dict(numbered[start : start + BATCH]) for start in range(0, len(entries), BATCH))
        await gather_all(self.aws.persist(partial(attempt, batch), until) for batch in batches)
        return refused


async def publish(aws: Aws, batch: Sequence[Envelope], arn: str, by_key: bool) -> Results:
    """Raises if the topic is not there or not allowed, and nothing was stored."""
    results = await _send(
        lambda entries: aws.sns("publish_batch", TopicArn=arn, PublishBatchRequestEntries=entries),
        [wire.encode(envelope, to_topic=True, now=0, by_key=by_key) for envelope in batch],
        aws.options.max_message_bytes,
        arn,
    )
    missing = [result for result in results if isinstance(result, NotFound | AccessDenied)]
    if missing and len(missing) == len(results):
        raise missing[0]
    return results


async def _send(
    request: Callable[[list[Json]], Awaitable[Json]],
    encoded: Sequence[tuple[Json, int]],
    limit: int,
    where: str,
) -> Results:
    """Send entries through PublishBatch or SendMessageBatch, at most `limit` bytes a request."""
    sizes = [size for _, size in encoded]
    results: Results = [None] * len(encoded)

    def fail(index: int, error: UnibusError) -> None:
        # A fault of one request is no reason to take the whole connection for lost.
        kind = PublishRefused if isinstance(error, Invalid) else BrokerError
        results[index] = kind(str(error)) if isinstance(error, Invalid | ServerFault) else error

    async def send_batch(batch: list[int]) -> None:
        try:
            response = await request([{"Id": str(index), **encoded[index][0]} for index in batch])
        except UnibusError as error:
            if isinstance(error, Invalid) and len(batch) > 1:
                # One entry can spoil a request, as on a topic with a lowered size limit.
                await gather_all(send_batch([index]) for index in batch)
            else:
                for index in batch:
                    fail(index, error)
            return
        unconfirmed = set(batch) - {int(entry["Id"]) for entry in response.get("Successful", ())}
        failed = {int(entry["Id"]): entry for entry in response.get("Failed", ())}
        for index in unconfirmed:
            if index in failed:
                fail(index, entry_error(failed[index], f"Sending to {where}"))
            else:
                fail(index, BrokerError(f"{where} neither confirmed nor refused the message."))

    batches: list[list[int]] = []
    for index, size in enumerate(sizes):
        last = batches[-1] if batches else []
        if size > limit:
            text = f"The message takes {size} bytes, and {where} allows {limit}."
            results[index] = PublishRefused(text)
        elif 0 < len(last) < BATCH and sum(sizes[each] for each in (*last, index)) <= limit:
            last.append(index)
        else:
            batches.append([index])
    await gather_all(map(send_batch, batches))
    return results
