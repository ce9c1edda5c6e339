"""Sending in batches, with a result for each message."""

from collections.abc import Awaitable, Callable, Sequence

from unibus.driver import (
    AccessDenied,
    BrokerError,
    Envelope,
    NotFound,
    PublishRefused,
    UnibusError,
    gather_all,
)
from unibus_sqs import limits, wire
from unibus_sqs.client.aws import Aws
from unibus_sqs.client.queues import Queue
from unibus_sqs.errors import Invalid, entry_error
from unibus_sqs.wire import Json


async def to_topic(
    aws: Aws, batch: Sequence[Envelope], arn: str, by_key: bool
) -> list[UnibusError | None]:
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


async def to_queue(
    queue: Queue, batch: Sequence[Envelope], now: float, by_key: bool = False
) -> list[UnibusError | None]:
    return await _send(
        lambda entries: queue.call("send_message_batch", Entries=entries),
        [wire.encode(e, to_topic=False, now=now, fifo=queue.fifo, by_key=by_key) for e in batch],
        limits.QUEUE_BYTES,
        queue.url,
    )


async def _send(
    request: Callable[[list[Json]], Awaitable[Json]],
    encoded: Sequence[tuple[Json, int]],
    limit: int,
    where: str,
) -> list[UnibusError | None]:
    """Send entries through PublishBatch or SendMessageBatch, at most `limit` bytes a request."""
    sizes = [size for _, size in encoded]
    results: list[UnibusError | None] = [
        PublishRefused(f"The message takes {size} bytes, and {where} allows {limit}.")
        if size > limit
        else None
        for size in sizes
    ]

    def fail(index: int, error: UnibusError) -> None:
        results[index] = PublishRefused(str(error)) if isinstance(error, Invalid) else error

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

    await gather_all(send_batch(batch) for batch in wire.batches(sizes, limit))
    return results
