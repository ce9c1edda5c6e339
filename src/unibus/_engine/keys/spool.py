"""What one partition has aside, as the lines of its journal add up. Bodies stay in a file."""

import json
import tempfile
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from unibus._codec import wire
from unibus._engine.keys.notes import BUSY, Note
from unibus.driver import KeyAside

IN_MEMORY = 2**20
_REMEMBERED = 4096
_SUSPECTS = 64


@dataclass(slots=True)
class Backlog:
    """One key's messages, by where their lines begin."""

    lines: "array[int]" = field(default_factory=lambda: array("q"))
    first: int = 0
    note: int | None = None
    due: float = 0.0
    count: int = 1
    """The delivery count of the next `suspects`, any of which may have killed a worker."""
    suspects: int = 0

    def __len__(self) -> int:
        return len(self.lines) - self.first


def line(*change: Any, data: str = "") -> bytes:
    """A change, and after a tab the JSON that need not be parsed to apply it. Stored data."""
    return f"{json.dumps(change)}\t{data}\n".encode()


class Spool:
    def __init__(self) -> None:
        self.keys: dict[str, Backlog] = {}
        self.seen: dict[str, None] = {}
        """The latest messages that were copied, since their originals may be delivered again."""
        self.messages = self.size = 0
        """How many messages it has, and the bytes of all lines so far."""
        self.weight = 0
        """The bytes of those messages."""
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115

    def close(self) -> None:
        self.keys = {}
        self._file.close()

    def apply(self, text: bytes) -> bytes:
        at = self._file.seek(self.size)
        self.size += self._file.write(text)
        match json.loads(text[: text.index(b"\t")]):
            case ["add", key]:
                self.keys.setdefault(key, Backlog()).lines.append(at)
                self.messages, self.weight = self.messages + 1, self.weight + len(text)
            case ["note", key, due, count, suspects]:
                backlog = self.keys[key]
                backlog.note = None if text.endswith(b"\t\n") else at
                backlog.due, backlog.count, backlog.suspects = due, count, suspects
            case ["done", key]:
                backlog = self.keys[key]
                self.messages -= 1
                self.weight -= len(self._line(backlog.lines[backlog.first]))
                backlog.first, backlog.note, backlog.due = backlog.first + 1, None, 0.0
                backlog.suspects = max(0, backlog.suspects - 1)
                backlog.count = backlog.count if backlog.suspects else 1
                if not backlog:
                    del self.keys[key]
            case ["seen", *identities]:
                for identity in identities:
                    self.seen[identity] = self.seen.pop(identity, None)
                while len(self.seen) > _REMEMBERED:
                    del self.seen[next(iter(self.seen))]
            case ["crash", now]:
                for backlog in self.keys.values():
                    if backlog.due <= now:
                        backlog.count, backlog.suspects = backlog.count + 1, _SUSPECTS
        return text

    def first(self, key: str) -> Any:
        """The data of a key's first message."""
        backlog = self.keys[key]
        return json.loads(self._data(backlog.lines[backlog.first]))

    def note(self, key: str) -> str:
        return self._data(self.keys[key].note)

    def listed(self) -> list[KeyAside]:
        """A key whose first message has no note is catching up, and is given one that says so."""

        def note(key: str) -> str:
            if text := self.note(key):
                return text
            since = wire.parse_time((headers := self.first(key)[0]).get(wire.TIME))
            return Note(BUSY, since.timestamp() if since else 0.0, 0.0, headers).text()

        return [KeyAside(key, note(key), len(backlog)) for key, backlog in self.keys.items()]

    def snapshot(self) -> Iterator[bytes]:
        """The fewest lines that give the state of this moment, however much later they are read."""
        keys = {k: replace(b, lines=b.lines[b.first :], first=0) for k, b in self.keys.items()}

        def lines(seen: bytes) -> Iterator[bytes]:
            yield seen
            for key, each in keys.items():
                yield from map(self._line, each.lines)
                note = self._data(each.note)
                yield line("note", key, each.due, each.count, each.suspects, data=note)

        return lines(line("seen", *self.seen))

    def _line(self, at: int) -> bytes:
        self._file.seek(at)
        return self._file.readline()

    def _data(self, at: int | None) -> str:
        return "" if at is None else self._line(at).partition(b"\t")[2][:-1].decode()
