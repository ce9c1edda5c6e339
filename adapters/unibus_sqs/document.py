"""Documents, such as the shared state: text by key, as one message in a FIFO queue.

A reader receives it without hiding it. A writer hides it, which keeps other writers out, sends its
successor, and only then deletes it. If a writer dies or is late there are several messages for a
while, so each entry has the time of its writing, and the latest stands.
"""

import base64
import json
import math
import time
import uuid
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress

from unibus.driver import Busy, NotFound, PublishRefused, Resource, SharedState
from unibus_sqs import limits, names, plan
from unibus_sqs.client.aws import Queue
from unibus_sqs.client.errors import Exists
from unibus_sqs.lookup import Lookup
from unibus_sqs.wire import Json

_HIDE_SECONDS = 5
_WAIT_SECONDS = 2
_FORGET_AFTER = 300.0


class Document:
    def __init__(self, queue: Queue, messages: Sequence[Json] = ()) -> None:
        self._queue, self._saved = queue, False
        self._receipts = [message["ReceiptHandle"] for message in messages]
        self._entries: dict[str, tuple[float, str | None]] = {}
        """By key: when it was written, and its text, or None if it was removed."""
        for message in messages:
            with suppress(ValueError, TypeError, AttributeError, zlib.error):  # Not one of ours.
                stored = json.loads(zlib.decompress(base64.b64decode(message["Body"])))
                for key, (at, text) in stored.items():
                    if at >= self._entries.get(key, (0, None))[0]:
                        self._entries[key] = at, text

    def texts(self) -> dict[str, str]:
        return {key: text for key, (_, text) in self._entries.items() if text is not None}

    async def save(self, changes: Mapping[str, str | None], limit: float = math.inf) -> None:
        """Send its successor. Past `limit` bytes, it unlocks and raises `PublishRefused`."""
        now, entries = time.time(), self._entries
        for key, text in changes.items():
            # Later than what it replaces, whatever that writer's clock said.
            entries[key] = max(now, entries.get(key, (0, None))[0] + 0.001), text
        for key, (at, text) in list(entries.items()):
            if at < now - _FORGET_AFTER and (text is None or key.startswith(SharedState.HEARTBEAT)):
                del entries[key]
        body = base64.b64encode(zlib.compress(json.dumps(entries).encode())).decode()
        if len(body) > limit:
            await self.unlock()
            raise PublishRefused(f"The queue {self._queue.name} has no room for more notes.")
        fifo = {"MessageGroupId": "state", "MessageDeduplicationId": uuid.uuid4().hex}
        await self._queue.call("send_message", MessageBody=body, **fifo)
        self._saved = True

    async def unlock(self) -> None:
        if self._saved:
            await self._queue.delete(self._receipts, patience=0)
        else:
            await self._queue.hide([(receipt, 0) for receipt in self._receipts], patience=0)


async def read(queue: Queue, *, lock: bool = False) -> Document:
    """Raises `Busy` while another has it locked."""
    ask = {"MaxNumberOfMessages": limits.BATCH, "WaitTimeSeconds": _WAIT_SECONDS}
    for is_first in (True, False):
        answer = await queue.call("receive_message", VisibilityTimeout=_HIDE_SECONDS * lock, **ask)
        if messages := answer.get("Messages"):
            return Document(queue, messages)
        if not is_first or await queue.size():
            break
        # The counts lag, so none is no proof that the queue is empty. An empty document is
        # harmless, and the queue gives it out only behind any that a writer is holding.
        await Document(queue).save({})
    raise Busy(f"Another process is writing to the queue {queue.name}.")


async def create_queue(lookup: Lookup, params: Json) -> bool:
    """Make a queue, with an empty document if it is for one. False if it has other settings."""
    with suppress(Exists):
        made = await lookup.aws.sqs("create_queue", **params)
        queue = lookup.remember(params["QueueName"], made["QueueUrl"])
        if params["Attributes"].get("VisibilityTimeout") == "0":  # An empty one makes readers wait.
            await Document(queue).save({})
        return True
    return False


class SqsState(SharedState):
    # A read is one request and a write three: at most eleven in any minute.
    interval = 12.0
    write_interval = 24.0

    def __init__(self, lookup: Lookup, namespace: str) -> None:
        self._lookup, self._namespace = lookup, namespace
        self._name = names.state_queue(namespace)
        self._settings = plan.document_queue(lookup.aws, self._name)

    def plan(self) -> Sequence[Resource]:
        return [Resource("SQS queue", self._name, "groups, pauses and workers", self._settings)]

    async def declare(self) -> None:
        await create_queue(self._lookup, self._settings)

    async def delete(self) -> None:
        with suppress(NotFound):
            await (await self._lookup.queue(self._name)).call("delete_queue")
        self._lookup.forget(self._name)

    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        state = await read(await self._lookup.queue(self._name), lock=bool(changes))
        if changes:
            await state.save(changes)
            await state.unlock()
        return state.texts()

    async def topics(self) -> Mapping[str, Sequence[str]]:
        found: dict[str, list[str]] = {}
        for queue in await self._lookup.queues_named(names.namespace_prefix(self._namespace)):
            if owner := names.owner_of(self._namespace, queue):
                found.setdefault(owner[0], []).append(owner[1])
        return found
