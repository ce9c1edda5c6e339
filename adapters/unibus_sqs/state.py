"""The namespace's shared state, which is one document."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from unibus.driver import NotFound, Resource, SharedState
from unibus_sqs import document, names, plan
from unibus_sqs.client.aws import Aws
from unibus_sqs.errors import Exists, repeatable
from unibus_sqs.lookup import Lookup


class SqsState(SharedState):
    # A read is one request and a write three: at most eleven in any minute.
    interval = 12.0
    write_interval = 24.0

    def __init__(self, aws: Aws, lookup: Lookup, namespace: str) -> None:
        self._aws, self._lookup, self._namespace = aws, lookup, namespace
        self._name = names.state_queue(namespace)
        self._settings = plan.document_queue(aws, self._name)

    def plan(self) -> Sequence[Resource]:
        return [Resource("SQS queue", self._name, "groups, pauses and workers", self._settings)]

    @repeatable
    async def declare(self) -> None:
        with suppress(Exists):
            made = await self._aws.sqs("create_queue", **self._settings)
            self._lookup.remember(self._name, made["QueueUrl"])
            # A receive from an empty queue would wait.
            await document.Document(await self._lookup.queue(self._name)).save({})

    @repeatable
    async def delete(self) -> None:
        with suppress(NotFound):
            await (await self._lookup.queue(self._name)).call("delete_queue")
        self._lookup.forget(self._name)

    @repeatable
    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        state = await document.read(await self._lookup.queue(self._name), lock=bool(changes))
        if changes:
            await state.save(changes)
            await state.unlock()
        return state.texts()

    @repeatable
    async def topics(self) -> Mapping[str, Sequence[str]]:
        found: dict[str, list[str]] = {}
        for queue in await self._lookup.queues_named(names.namespace_prefix(self._namespace)):
            if owner := names.owner_of(self._namespace, queue):
                found.setdefault(owner[0], []).append(owner[1])
        return found
