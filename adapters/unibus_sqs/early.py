"""Moving a topic's early messages from their queue to those of its first groups."""

from collections.abc import Sequence

from unibus.driver import gather_all
from unibus_sqs.client.queues import HIDDEN, READY, Queue
from unibus_sqs.limits import BATCH
from unibus_sqs.wire import Json

_HIDE_SECONDS = 10
_ROUNDS = 5
_FIFO_FIELDS = ("MessageGroupId", "MessageDeduplicationId")


async def catch_up(source: Queue, targets: Sequence[Queue]) -> None:
    """Move messages until none is left, or it is plain that publishers keep ahead."""
    for _ in range(_ROUNDS):
        if not (left := await _count(source)):
            return
        while left > 0:
            moved = await _move(source, targets, 1)
            left = left - moved if moved else await _count(source)


async def drain(source: Queue, targets: Sequence[Queue], wait: int) -> None:
    """Move all, also what a process held when it died. `wait` is for what SNS still delivers."""
    while await _move(source, targets, wait) or await _count(source):
        wait = max(wait, 1)


async def _count(queue: Queue) -> int:
    counts = await queue.counts()
    return counts[READY] + counts[HIDDEN]


async def _move(source: Queue, targets: Sequence[Queue], wait: int) -> int:
    answer = await source.call(
        "receive_message",
        MaxNumberOfMessages=BATCH,
        WaitTimeSeconds=wait,
        VisibilityTimeout=_HIDE_SECONDS,
        MessageAttributeNames=["All"],
        MessageSystemAttributeNames=["All"],
    )
    if messages := answer.get("Messages", ()):
        await gather_all(_send(target, messages) for target in targets)
        await source.delete([message["ReceiptHandle"] for message in messages], _HIDE_SECONDS)
    return len(messages)


async def _send(queue: Queue, messages: Sequence[Json]) -> None:
    # One by one: ten need not fit in a request, and of a batch a later one may succeed alone.
    for message in messages:
        attributes = {
            name: {key: value for key, value in attribute.items() if "List" not in key}
            for name, attribute in message.get("MessageAttributes", {}).items()
        }
        fifo = {key: message["Attributes"][key] for key in _FIFO_FIELDS if queue.fifo}
        body = message["Body"]
        await queue.call("send_message", MessageBody=body, MessageAttributes=attributes, **fifo)
