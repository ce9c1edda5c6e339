"""One SQS queue, and the batch requests that settle its messages."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from unibus.driver import Disconnected, UnibusError, gather_all
from unibus_sqs.client.aws import ANSWER_SECONDS, Aws
from unibus_sqs.errors import Invalid, entry_error
from unibus_sqs.limits import BATCH
from unibus_sqs.names import FIFO
from unibus_sqs.wire import Json

READY = "ApproximateNumberOfMessages"
HIDDEN = "ApproximateNumberOfMessagesNotVisible"
DELAYED = "ApproximateNumberOfMessagesDelayed"

_SYSTEM_ATTRIBUTES = ["ApproximateReceiveCount", "MessageGroupId", "SentTimestamp"]


class Queue:
    """`patience` is for how many seconds a call rides out throttling and broken connections."""

    def __init__(self, aws: Aws, url: str, region: str | None = None) -> None:
        self.aws = aws
        self.url = url
        self.name = url.rpartition("/")[2]
        self.fifo = url.endswith(FIFO)
        self._region = region

    async def call(self, operation: str, **params: Any) -> Json:
        return await self.aws.sqs(operation, self._region, QueueUrl=self.url, **params)

    async def attributes(self, *names: str) -> dict[str, str]:
        response = await self.call("get_queue_attributes", AttributeNames=list(names))
        return dict(response.get("Attributes", {}))

    async def counts(self) -> dict[str, int]:
        found = await self.attributes(READY, HIDDEN, DELAYED)
        return {name: int(found[name]) for name in (READY, HIDDEN, DELAYED)}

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

    def _request(self, operation: str, **params: Any) -> Json:
        endpoint = ("sqs", self._region or self.aws.region)
        return self.aws.request(endpoint, operation, {"QueueUrl": self.url, **params})

    async def delete(self, receipts: Sequence[str], patience: float) -> list[int]:
        """Delete messages. Returns the indices of those that are no longer ours."""
        entries = [{"ReceiptHandle": receipt} for receipt in receipts]
        return await self._settle("delete_message_batch", entries, patience)

    async def hide(self, receipts: Sequence[tuple[str, int]], patience: float) -> list[int]:
        """Hide each for so many seconds from now. Returns the indices of those no longer ours."""
        entries = [
            {"ReceiptHandle": receipt, "VisibilityTimeout": seconds}
            for receipt, seconds in receipts
        ]
        return await self._settle("change_message_visibility_batch", entries, patience)

    async def _settle(self, operation: str, entries: Sequence[Json], patience: float) -> list[int]:
        until = time.monotonic() + patience
        refused: list[int] = []

        async def settle(start: int) -> None:
            left = {str(i): entry for i, entry in enumerate(entries[start : start + BATCH], start)}

            async def attempt() -> None:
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

            await self.aws.persist(attempt, until)

        await gather_all(settle(start) for start in range(0, len(entries), BATCH))
        return refused
