"""Topics' newest messages. A topic has one subscription, for as long as anybody watches."""

import asyncio
import math
import time
from collections import deque
from dataclasses import dataclass
from datetime import datetime

from unibus import Bus, Busy, Message
from unibus._admin import operations
from unibus._admin.application import Application
from unibus._admin.find import tailing
from unibus._admin.matching import patterns, searchable
from unibus.console.bodies import without_secrets
from unibus.console.tasks import Tasks, explained

KEPT = 100
_BODY_BYTES = 4096
_AT_ONCE = 8
_UNWATCHED = 150.0  # A browser wakes a tab in the background only once a minute.
_PUSHED_OUT = 10.0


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
    def of(cls, number: int, message: Message[bytes], hide_payloads: bool) -> "Seen":
        body = b"" if hide_payloads else message.body
        headers, start = without_secrets(message.headers), body[:_BODY_BYTES]
        return cls(number, message.id, message.key, message.time, headers, start, len(body))

    def has(self, words: str) -> bool:
        texts = self.key, *self.headers.values(), self.body.decode(errors="replace")
        text = searchable(texts, [self.id]) if words else ""
        return all(any(each in text for each in patterns(word)) for word in words.split())


class Tail:
    def __init__(self) -> None:
        self.messages: deque[Seen] = deque(maxlen=KEPT)
        """Newest first."""
        self.count = 0
        self.following = self.listening = False
        self.since: float | None = None
        self.gaps: deque[tuple[float, float]] = deque(maxlen=5)
        """The latest spans in which it heard nothing, whatever was published."""
        self.error: str | None = None
        self.watched = time.monotonic()
        self._heard_at = 0.0

    def listens(self) -> None:
        now = time.time()
        if self.since and not self.listening:
            self.gaps.append((self._heard_at, now))
        self.since, self._heard_at = self.since or now, now
        self.listening, self.error = True, None


class Tails:
    def __init__(self, bus: Bus, tasks: Tasks, hide_payloads: bool) -> None:
        self._bus, self._tasks, self._hide_payloads = bus, tasks, hide_payloads
        self._tails: dict[str, Tail] = {}

    def watch(self, topic: str) -> Tail:
        if topic not in self._tails and len(self._tails) >= _AT_ONCE:
            oldest = min(self._tails, key=lambda name: self._tails[name].watched)
            if time.monotonic() - self._tails[oldest].watched < _PUSHED_OUT:
                raise Busy(f"The console follows {_AT_ONCE} topics already. Close one of them.")
            self._tails.pop(oldest).watched = -math.inf
        tail = self._tails.setdefault(topic, Tail())
        tail.watched = time.monotonic()
        if not tail.following:
            tail.following = True
            self._tasks.start(self._follow(topic, tail))
        return tail

    async def _follow(self, topic: str, tail: Tail) -> None:
        async def note(message: Message[bytes]) -> None:
            tail.count += 1
            tail.messages.appendleft(Seen.of(tail.count, message, self._hide_payloads))

        def is_watched() -> bool:
            return time.monotonic() < tail.watched + _UNWATCHED

        while is_watched():
            try:
                async with tailing(bus := Application(self._bus).bare_bus(grace=1), topic, note):
                    while is_watched():
                        if reasons := operations(bus).reasons():
                            tail.listening, tail.error = False, " ".join(reasons.values())
                        else:
                            tail.listens()
                        await asyncio.sleep(0.1)
                    tail.listening = False
            except Exception as error:
                tail.listening, tail.error = False, explained(error)
                await asyncio.sleep(5)
        tail.following = False
