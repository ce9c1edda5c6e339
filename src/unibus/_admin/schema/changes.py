"""The changes between two AsyncAPI documents that break services built on the older one."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from unibus._admin.schema.asyncapi import ONLY_EVENTS, TOPIC_MESSAGE, TYPE, UNKNOWN
from unibus._admin.schema.subset import Comparison, Gap, Schema, follow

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
    events: dict[str, Schema]
    only_events: bool
    """Its model is no more than its events, so comparing those says all."""
    strict: list[str]
    """The operations that dead-letter a type which they do not know."""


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
        changes += _event_changes(name, old, new, was, now)
        for gap in _refused_now(old, new, was, now):
            changes.append(Change(name, gap.field, "producers", gap.explain("before", "now")))
        for gap in _refused_before(old, new, was, now):
            changes.append(Change(name, gap.field, "consumers", gap.explain("now", "before")))
    return list(dict.fromkeys(changes))


def _event_changes(
    topic: str, old: Document, new: Document, was: _Channel, now: _Channel
) -> Iterator[Change]:
    """Each event is compared with its namesake alone, whatever other event it would fit."""
    for event, before in was.events.items():
        if (after := now.events.get(event)) is None:
            yield Change(topic, "", "producers", f'the event "{event}" is gone')
            continue
        for gap in Comparison(old, new).gaps(before, after):
            reason = f'in "{event}", {gap.explain("before", "now")}'
            yield Change(topic, gap.field, "producers", reason)
        for gap in Comparison(new, old).gaps(after, before):
            reason = f'in "{event}", {gap.explain("now", "before")}'
            yield Change(topic, gap.field, "consumers", reason)
    for event in now.events if was.strict else ():
        if event not in was.events:
            reason = f'the event "{event}" is new, and {", ".join(was.strict)} would dead-letter it'
            yield Change(topic, "", "consumers", reason)


def _refused_now(old: Document, new: Document, was: _Channel, now: _Channel) -> Iterator[Gap]:
    whole = None if was.only_events and now.only_events else now.written
    for name, reader in {TOPIC_MESSAGE: whole, **now.read}.items():
        earlier = was.read.get(name, was.written)
        # With no model on the topic, all that is known of producers is that they suit the handler.
        writer = earlier if was.written is None else was.written
        if writer is not None and reader is not None:
            known = set() if earlier is None else set(Comparison(old, old).gaps(writer, earlier))
            yield from (g for g in Comparison(old, new).gaps(writer, reader) if g not in known)


def _refused_before(old: Document, new: Document, was: _Channel, now: _Channel) -> Iterator[Gap]:
    if was.written is None and now.written is None:
        return
    whole = None if was.only_events and now.only_events else was.written
    for reader in (whole, *was.read.values()):
        if reader is not None:
            known = [] if was.written is None else Comparison(old, old).gaps(was.written, reader)
            gaps = Comparison(new, old).gaps(now.written or {}, reader)
            yield from (gap for gap in gaps if gap not in known)


def _channels(document: Document) -> dict[str, _Channel]:
    channels = {}
    refusing = {n: o for n, o in document.get("operations", {}).items() if o.get(UNKNOWN) == "dead"}
    for key, reference in document["channels"].items():
        channel = follow(document, reference)
        messages = {n: follow(document, m) for n, m in channel.get("messages", {}).items()}
        own = messages.pop(TOPIC_MESSAGE)
        settings = {w.removeprefix("x-unibus-"): channel[w] for w in _SHAPE if w in channel}
        settings["the content type"] = own.get("contentType")
        described = {name: each for name, each in messages.items() if "payload" in each}
        read = {name: each["payload"] for name, each in described.items() if TYPE not in each}
        events = {each[TYPE]: each["payload"] for each in described.values() if TYPE in each}
        strict = [n for n, o in refusing.items() if follow(document, o["channel"]) == channel]
        channels[channel.get("address") or key] = _Channel(
            settings, own.get("payload"), read, events, ONLY_EVENTS in own, strict
        )
    return channels
