"""The namespace's shared state: one message in a FIFO queue, which holds every entry.

A reader receives it without hiding it. A writer hides it, which keeps other writers out, sends its
successor, and only then deletes it. If a writer dies or is late there are several messages for a
while, so each entry has the time of its writing, and the latest stands.
"""

import base64
import json
import time
import uuid
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias

from unibus.driver import Busy, NotFound, Resource, SharedState
from unibus_sqs import limits, names, plan
from unibus_sqs.client.aws import Aws
from unibus_sqs.client.queues import Queue
from unibus_sqs.errors import Exists, repeatable
from unibus_sqs.lookup import Lookup
from unibus_sqs.wire import Json

Document: TypeAlias = dict[str, tuple[float, str | None]]
"""By key: when it was written, and its text, or None if it was removed."""

_HIDE_SECONDS = 5
_WAIT_SECONDS = 2
_FORGET_AFTER = 300.0


class SqsState(SharedState):
    # A read is one request and a write three: at most eleven in any minute.
    interval = 12.0
    write_interval = 24.0

    def __init__(self, aws: Aws, lookup: Lookup, namespace: str) -> None:
        self._aws, self._lookup, self._namespace = aws, lookup, namespace
        self._name = names.state_queue(namespace)

    def _settings(self) -> Json:
        params = plan.queue(self._aws, self._name, limits.MAX_RETENTION)
        params["Attributes"]["VisibilityTimeout"] = "0"
        return params

    def plan(self) -> Sequence[Resource]:
        return [Resource("SQS queue", self._name, "groups, pauses and workers", self._settings())]

    @repeatable
    async def declare(self) -> None:
        with suppress(Exists):
            made = await self._aws.sqs("create_queue", **self._settings())
            self._lookup.remember(self._name, made["QueueUrl"])
            # A receive from an empty queue would wait.
            await _send(await self._lookup.queue(self._name), {})

    @repeatable
    async def delete(self) -> None:
        with suppress(NotFound):
            await (await self._lookup.queue(self._name)).call("delete_queue")
        self._lookup.forget(self._name)

    @repeatable
    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        queue = await self._lookup.queue(self._name)
        if not (messages := await _receive(queue, hide=bool(changes))):
            # The counts lag, so none is no proof that the queue is empty. An empty document is
            # harmless, and the queue gives it out only behind any that a writer is holding.
            if not any((await queue.counts()).values()):
                await _send(queue, {})
                messages = await _receive(queue, hide=bool(changes))
            if not messages:
                raise Busy(f"Another process is writing to the queue {queue.name}.")
        document, now = _merged(messages), time.time()
        if changes:
            for key, text in changes.items():
                # Later than what it replaces, whatever that writer's clock said.
                document[key] = max(now, document.get(key, (0, None))[0] + 0.001), text
            document = {
                key: (at, text)
                for key, (at, text) in document.items()
                if at > now - _FORGET_AFTER or not (text is None or key.startswith(self.HEARTBEAT))
            }
            await _send(queue, document)
            await queue.delete([message["ReceiptHandle"] for message in messages], patience=0)
        return {key: text for key, (_, text) in document.items() if text is not None}

    @repeatable
    async def topics(self) -> Mapping[str, Sequence[str]]:
        found: dict[str, list[str]] = {}
        for queue in await self._lookup.queues_named(names.namespace_prefix(self._namespace)):
            if owner := names.owner_of(self._namespace, queue):
                found.setdefault(owner[0], []).append(owner[1])
        return found


async def _receive(queue: Queue, *, hide: bool) -> Sequence[Json]:
    answer = await queue.call(
        "receive_message",
        MaxNumberOfMessages=limits.BATCH,
        WaitTimeSeconds=_WAIT_SECONDS,
        VisibilityTimeout=_HIDE_SECONDS if hide else 0,
    )
    return list(answer.get("Messages", []))


async def _send(queue: Queue, document: Document) -> None:
    body = base64.b64encode(zlib.compress(json.dumps(document).encode())).decode()
    fifo = {"MessageGroupId": "state", "MessageDeduplicationId": uuid.uuid4().hex}
    await queue.call("send_message", MessageBody=body, **fifo)


def _merged(messages: Sequence[Json]) -> Document:
    document: Document = {}
    for message in messages:
        with suppress(ValueError, TypeError, AttributeError, zlib.error):  # Not one of ours.
            stored = json.loads(zlib.decompress(base64.b64decode(message["Body"])))
            for key, (at, text) in stored.items():
                if at >= document.get(key, (0, None))[0]:
                    document[key] = at, text
    return document
