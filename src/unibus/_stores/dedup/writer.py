"""Sharing a store's round trips among the messages that are being handled."""

import asyncio
from collections.abc import Sequence
from typing import TypeAlias

from unibus._stores.dedup.store import Change
from unibus._stores.dedup.watched import WatchedStore
from unibus.driver import cancel_and_wait, spawn
from unibus.errors import UnibusError

Answer: TypeAlias = asyncio.Future[str | UnibusError | None]
"""The entry's holder after a change, None if it is completed, or why the change failed."""

_MOST_CHANGES = 1000


class Writer:
    """Has one round trip under way at a time, and the next takes what has gathered meanwhile.

    An entry's changes go in order, one in a round trip, so no claim lands after its release.
    """

    def __init__(self, watched: WatchedStore) -> None:
        self._watched = watched
        self._waiting: list[tuple[Change, Answer]] = []
        self._task: asyncio.Task[None] | None = None

    def write(self, change: Change) -> Answer:
        """Try once. Cancelling the answer withdraws a change that has not been sent."""
        answer: Answer = asyncio.Future()
        self._waiting.append((change, answer))
        if self._task is None or self._task.done():
            self._task = spawn(self._drain())
        return answer

    async def close(self) -> None:
        await cancel_and_wait([self._task])
        await self._watched.close()

    async def _drain(self) -> None:
        while batch := self._next_batch():
            await self._send(batch)

    def _next_batch(self) -> list[tuple[Change, Answer]]:
        batch: dict[str, tuple[Change, Answer]] = {}
        waiting, self._waiting = self._waiting, []
        for change, answer in waiting:
            if change.entry in batch or len(batch) == _MOST_CHANGES:
                self._waiting.append((change, answer))
            elif not answer.cancelled():
                batch[change.entry] = change, answer
        return list(batch.values())

    async def _send(self, batch: list[tuple[Change, Answer]]) -> None:
        changes, watched = [change for change, _ in batch], self._watched
        results: Sequence[str | UnibusError | None]
        try:
            results = await watched.call(lambda: watched.store.write(changes))
        except UnibusError as error:
            results = [error] * len(batch)
        for (_, answer), result in zip(batch, results, strict=True):
            if not answer.cancelled():
                answer.set_result(result)
