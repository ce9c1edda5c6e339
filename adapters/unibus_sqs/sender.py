"""Sending in batches, with a result for each message."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence

from unibus.driver import BrokerError, PublishRefused, UnibusError
from unibus_sqs import wire
from unibus_sqs.aws import together
from unibus_sqs.errors import Invalid
from unibus_sqs.queues import entry_error
from unibus_sqs.wire import Json


async def send(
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
                await together(send_batch([index]) for index in batch)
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

    await together(send_batch(batch) for batch in wire.batches(sizes, limit))
    return results
