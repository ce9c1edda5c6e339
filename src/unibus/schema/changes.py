"""The changes between two AsyncAPI documents that break services built on the older one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from unibus.schema.asyncapi import TOPIC_MESSAGE
from unibus.schema.subset import Comparison, Gap, Schema, follow

Document = Mapping[str, Any]

_SHAPE = "x-unibus-ordered", "x-unibus-partitions", "x-unibus-durable", "x-unibus-key"


@dataclass(frozen=True)
class Change:
    topic: str
    field: str
    """A path such as "lines[].price", or nothing for the whole message."""
    breaks: Literal["producers", "consumers", "producers and consumers"]
    reason: str


@dataclass
class _Channel:
    settings: dict[str, Any]
    written: Schema | None
    """The topic's model, if it has one."""
    read: dict[str, Schema]
    """What each operation accepts, where that is another model."""


def breaking_changes(old: Document, new: Document) -> list[Change]:
    """What existing producers send must still be accepted, and so must what new ones send."""
    before, after = _channels(old), _channels(new)
    changes: list[Change] = []
    for name, was in before.items():
        if (now := after.get(name)) is None:
            changes.append(Change(name, "", "producers and consumers", "the topic is gone"))
            continue
        for setting, value in was.settings.items():
            if now.settings.get(setting, value) != value:
                reason = f"{setting} was {value!r} and is now {now.settings[setting]!r}"
                changes.append(Change(name, "", "producers and consumers", reason))
        for gap in _refused_now(old, new, was, now):
            changes.append(Change(name, gap.field, "producers", gap.explain("before", "now")))
        for gap in _refused_before(old, new, was, now):
            changes.append(Change(name, gap.field, "consumers", gap.explain("now", "before")))
    return list(dict.fromkeys(changes))


def _refused_now(old: Document, new: Document, was: _Channel, now: _Channel) -> Iterator[Gap]:
    for name, reader in {TOPIC_MESSAGE: now.written, **now.read}.items():
        earlier = was.read.get(name, was.written)
        # With no model on the topic, all that is known of producers is that they suit the handler.
        writer = earlier if was.written is None else was.written
        if writer is not None and reader is not None:
            known = set() if earlier is None else set(Comparison(old, old).gaps(writer, earlier))
            yield from (g for g in Comparison(old, new).gaps(writer, reader) if g not in known)


def _refused_before(old: Document, new: Document, was: _Channel, now: _Channel) -> Iterator[Gap]:
    if was.written is None and now.written is None:
        return
    for reader in (was.written, *was.read.values()):
        if reader is not None:
            known = [] if was.written is None else Comparison(old, old).gaps(was.written, reader)
            gaps = Comparison(new, old).gaps(now.written or {}, reader)
            yield from (gap for gap in gaps if gap not in known)


def _channels(document: Document) -> dict[str, _Channel]:
    channels = {}
    for key, reference in document["channels"].items():
        channel = follow(document, reference)
        messages = {n: follow(document, m) for n, m in channel.get("messages", {}).items()}
        own = messages.pop(TOPIC_MESSAGE)
        settings = {
            word.removeprefix("x-unibus-"): channel[word] for word in _SHAPE if word in channel
        }
        settings["the content type"] = own.get("contentType")
        read = {name: each["payload"] for name, each in messages.items() if "payload" in each}
        channels[channel.get("address") or key] = _Channel(settings, own.get("payload"), read)
    return channels
