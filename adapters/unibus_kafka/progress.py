"""What a commit says beside its offset: stored data, format version 1."""

import json
from dataclasses import dataclass, field, replace
from itertools import accumulate

_MAX_METADATA = 4096  # The default of the broker's offset.metadata.max.bytes.
_MAX_RANGES = 512
_MAX_CRASHES = 16


@dataclass
class Progress:
    """A group's place in one partition."""

    offset: int
    """The first unfinished record."""

    held: int = 0
    """A worker may hold records below this offset. Zero after a clean hand-over."""

    busy: int = 0
    """How many it held at the time of the commit."""

    done: list[tuple[int, int]] = field(default_factory=list)
    """Half-open ranges of finished offsets beyond `offset`, ascending."""

    crashes: dict[int, int] = field(default_factory=dict)
    """For an offset, how many workers vanished that may have held the records below it."""

    topic: str = ""
    """The identity of the topic that these offsets are in, if it is known."""

    known: bool = field(default=True, compare=False)
    """False where the group has no offset, and begins at whatever is oldest. Not stored."""

    def take_over(self, end: int | None) -> None:
        """Count a crash if the last owner did not let go. `end` is the partition's end offset."""
        limit = self.held if end is None else min(self.held, end)
        if limit > self.offset:
            self.crashes[limit] = self.crashes.get(limit, 0) + 1
        while len(self.crashes) > _MAX_CRASHES:
            count = self.crashes.pop(min(self.crashes))
            self.crashes[min(self.crashes)] += count
        self.held = self.busy = 0

    def rewound(self, offset: int) -> "Progress":
        """With everything from `offset` on unfinished again. Never moves forwards."""
        if offset < self.offset:
            return Progress(offset)
        return replace(self, done=[(a, min(b, offset)) for a, b in self.done if a < offset])

    def unfinished(self, start: int, end: int) -> int:
        """How many offsets are left, in a partition that now reaches from `start` to `end`."""
        if self.offset <= end:
            start = max(start, self.offset)
        return end - start - sum(max(0, min(b, end) - max(a, start)) for a, b in self.done)

    def dump(self) -> tuple[int, str]:
        """The offset and the metadata to commit."""
        runs: list[int] = []
        last = self.offset
        for start, end in self.done[:_MAX_RANGES]:
            runs += (start - last, end - start)
            last = end
        while True:
            fields = {
                "held": self.held,
                "busy": self.busy,
                "done": runs,
                "crashes": sorted(self.crashes.items()),
                "topic": self.topic,
            }
            stated = {name: value for name, value in fields.items() if value}
            text = json.dumps({"unibus": 1, "at": self.offset, **stated}, separators=(",", ":"))
            if len(text) <= _MAX_METADATA:
                return self.offset, text
            # Forgetting the latest ranges repeats a suffix of each key, which keeps its order.
            runs = runs[: len(runs) // 4 * 2]

    @classmethod
    def load(cls, offset: int, metadata: str | None) -> "Progress":
        """Metadata of another client's, or for another offset, says nothing."""
        try:
            fields = json.loads(metadata or "")
            if fields["unibus"] != 1 or fields["at"] != offset:
                return cls(offset)
            edges = list(accumulate(map(_natural, fields.get("done", ())), initial=offset))
            return cls(
                offset,
                _natural(fields.get("held", 0)),
                _natural(fields.get("busy", 0)),
                list(zip(edges[1::2], edges[2::2], strict=True)),
                {_natural(end): _natural(count) for end, count in fields.get("crashes", ())},
                str(fields.get("topic", "")),
            )
        except (ValueError, TypeError, KeyError, RecursionError):
            return cls(offset)


def _natural(value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(value)
    return value
