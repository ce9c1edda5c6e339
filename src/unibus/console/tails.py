"""Topics' newest messages. A topic has one subscription, for as long as anybody watches."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from datetime import datetime

from unibus import Bus, Busy, Message
from unibus._admin.application import Application
from unibus._admin.topics import tailing
from unibus.console.bodies import without_secrets
from unibus.console.tasks import Tasks, explained

KEPT = 100
_BODY_BYTES = 4096
_AT_ONCE = 8
_UNWATCHED = 20.0


@dataclass(frozen=True)
class Seen:
    """As much of a message as a list shows."""

    number: int
    id: str
    key: str | None
    time: datetime | None
    headers: dict[str, str]
    body: bytes
    size: int

    @classmethod
    def of(cls, number: int, message: Message[bytes], hide_payloads: bool) -> Seen:
        body = b"" if hide_payloads else message.body
        headers = without_secrets(message.headers)
        return cls(
            number, message.id, message.key, message.time, headers, body[:_BODY_BYTES], len(body)
        )

    def has(self, words: str) -> bool:
        texts = self.id, self.key or "", *self.headers.values(), self.body.decode(errors="replace")
        text = "\n".join(texts).casefold()
        return all(word in text for word in words.casefold().split())


class Tail:
    def __init__(self) -> None:
        self.messages: deque[Seen] = deque(maxlen=KEPT)
        """Newest first."""
        self.count = 0
        self.listening = False
        self.error: str | None = None
        self.watched = time.monotonic()


class Tails:
    def __init__(self, bus: Bus, tasks: Tasks, hide_payloads: bool) -> None:
        self._bus, self._tasks, self._hide_payloads = bus, tasks, hide_payloads
        self._tails: dict[str, Tail] = {}

    def watch(self, topic: str) -> Tail:
        if (tail := self._tails.get(topic)) is None:
            if len(self._tails) >= _AT_ONCE:
                raise Busy(f"The console follows {_AT_ONCE} topics already. Close one of them.")
            tail = self._tails[topic] = Tail()
            self._tasks.start(self._follow(topic, tail))
        tail.watched = time.monotonic()
        return tail

    async def _follow(self, topic: str, tail: Tail) -> None:
        async def note(message: Message[bytes]) -> None:
            tail.count += 1
            tail.messages.appendleft(Seen.of(tail.count, message, self._hide_payloads))

        def time_left() -> float:
            return tail.watched + _UNWATCHED - time.monotonic()

        try:
            while time_left() > 0:
                try:
                    async with tailing(Application(self._bus).bare_bus(grace=1), topic, note):
                        tail.listening, tail.error = True, None
                        while time_left() > 0:
                            await asyncio.sleep(time_left())
                except Exception as error:
                    tail.listening, tail.error = False, explained(error)
                    await asyncio.sleep(5)
        finally:
            del self._tails[topic]
