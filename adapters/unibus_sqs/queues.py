"""One SQS queue, and the batch requests that settle its messages."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from unibus.driver import Disconnected, UnibusError
from unibus_sqs.aws import ANSWER_SECONDS, Aws, together
from unibus_sqs.errors import Invalid, from_code
from unibus_sqs.limits import BATCH
from unibus_sqs.wire import Json

READY = "ApproximateNumberOfMessages"
HIDDEN = "ApproximateNumberOfMessagesNotVisible"
DELAYED = "ApproximateNumberOfMessagesDelayed"

_SYSTEM_ATTRIBUTES = ["ApproximateReceiveCount", "MessageGroupId", "SentTimestamp"]


class Queue:
    """`patience` is for how many seconds a call rides out throttling and broken connections."""

    def __init__(self, aws: Aws, url: str) -> None:
        self.aws = aws
        self.url = url

    async def call(self, operation: str, **params: Any) -> Json:
        return await self.aws.sqs(operation, QueueUrl=self.url, **params)

    async def counts(self) -> dict[str, int]:
        names = [READY, HIDDEN, DELAYED]
        response = await self.call("get_queue_attributes", AttributeNames=names)
        return {name: int(response["Attributes"][name]) for name in names}

    def poll(self, count: int, wait: int, hide: int) -> list[Json]:
        """Receive messages. Blocks."""
        params = {
            "QueueUrl": self.url,
            "MaxNumberOfMessages": count,
            "WaitTimeSeconds": wait,
            "VisibilityTimeout": hide,
            "MessageAttributeNames": ["All"],
            "MessageSystemAttributeNames": _SYSTEM_ATTRIBUTES,
        }
        messages: list[Json] = self.aws.request("sqs", "receive_message", params).get(
            "Messages", []
        )
        return messages

    def hand_back(self, receipts: Sequence[str]) -> None:
        """Show up to ten messages again. Blocks. If it fails, their timeout does the same."""
        entries = [
            {"Id": str(index), "ReceiptHandle": receipt, "VisibilityTimeout": 0}
            for index, receipt in enumerate(receipts)
        ]
        with suppress(UnibusError):
            params = {"QueueUrl": self.url, "Entries": entries}
            self.aws.request("sqs", "change_message_visibility_batch", params)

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

        await together(settle(start) for start in range(0, len(entries), BATCH))
        return refused


def entry_error(entry: Json, what: str) -> UnibusError:
    """The error for one of a batch response's `Failed` entries."""
    return from_code(entry["Code"], entry.get("Message") or "", entry["SenderFault"], what)
