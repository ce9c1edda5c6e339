"""A group's dead letters: reading, mending, redriving and purging them."""

import asyncio
import contextlib
import dataclasses
import hashlib
import inspect
import pickle
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, KeysView, Sequence
from typing import TypeAlias

from unibus._api.dead_letter import DeadLetter, read_entry
from unibus._codec import Decoder, explain, wire
from unibus._codec.labels import GZIP, content_type_of
from unibus._engine.keys_aside import KeysAside
from unibus._engine.publish.envelopes import copy_envelope
from unibus._engine.runtime import Runtime
from unibus._util.validators import count
from unibus.driver import Header, gather_all, partition_for
from unibus.driver.model import Delivery, Envelope, GroupSpec, SideQueue, TopicSpec, digest
from unibus.errors import ConfigError, InvalidMessage, NotFound, UnibusError

_PAGE = 100
_MENDED_PAGE = 10  # Each has its old body and its new one in memory, blobs too.


Where: TypeAlias = Callable[[DeadLetter], bool]
Transform: TypeAlias = Callable[[DeadLetter], bytes]
_Page: TypeAlias = list[tuple[DeadLetter, Delivery]]


@dataclasses.dataclass
class Mender:
    """Turns the copies of a redrive into mended messages."""

    _runtime: Runtime
    _topic: TopicSpec
    _decode: Decoder
    _dry_run: bool

    async def mend(self, entry: DeadLetter, copy: Envelope, transform: Transform) -> None:
        """A blob that is gone for good starts as empty, so it can be replaced."""
        old = self._runtime.keys.readable(self._topic.name, copy.headers, await self._stored(copy))
        if not isinstance(body := transform(dataclasses.replace(entry, body=old)), bytes):
            raise ConfigError(
                f"transform must return bytes, and for {entry.id!r} returned {type(body).__name__}."
            )
        # An export shows a blob that it could not fetch as empty, which is no edit.
        if body != old and (body or wire.BLOB not in copy.headers):
            await self._replace(copy, entry.entry_id, body)

    async def _stored(self, copy: Envelope) -> bytes:
        if wire.BLOB not in copy.headers:
            return copy.body
        if self._runtime.blobs is None:
            raise ConfigError(
                f"The body of {copy.headers[wire.ID]!r} is in a blob store. Set blob_store."
            )
        try:
            return await self._runtime.blobs.fetch(copy.headers)
        except NotFound:
            return b""

    async def encrypt(self, copy: Envelope) -> None:
        """Encrypt a copy that is older than its topic's encryption, or workers would refuse it."""
        runtime, name = self._runtime, self._topic.name
        if wire.requires(copy.headers, wire.FEATURE_ENCRYPTION):
            return
        if await runtime.encryption.applies(name) and (
            (body := await self._stored(copy)) or wire.BLOB not in copy.headers
        ):
            headers = wire.without(copy.headers, wire.FEATURE_BLOB)
            headers.pop(wire.BLOB, None)
            copy.headers, copy.body = wire.unwrapped(headers, body, runtime.settings.max_body_bytes)
            runtime.keys.encrypt(name, copy)
            await runtime.publisher.fit(self._topic, copy, dry_run=self._dry_run)

    async def _replace(self, copy: Envelope, entry_id: str, body: bytes) -> None:
        """Put a body in, or raise `InvalidMessage` if a worker could not take it."""
        encrypted = wire.requires(copy.headers, wire.FEATURE_ENCRYPTION)
        for feature in (wire.FEATURE_BLOB, wire.FEATURE_ENCRYPTION):
            copy.headers = wire.without(copy.headers, feature)
        headers, original = copy.headers, copy.headers[wire.ID]
        # A worker without a model takes an empty body, so decoding would not notice.
        if not body and "json" in (content_type_of(headers) or "json"):
            raise InvalidMessage(
                f"The new body of {original!r} is empty, which is not JSON. To drop it, purge it."
            )
        stale: set[str] = {wire.BLOB, wire.TRUNCATED, Header.TOMBSTONE}
        if not body.startswith(GZIP):
            labels = (name for name in headers if name.lower() == "content-encoding")
            stale |= {name for name in labels if "gzip" in headers[name].lower()}
        for name in stale:
            headers.pop(name, None)
        headers.setdefault(wire.EDITED, original)
        # A new id, since dedup may know the old one as handled. The same edit gets the same id,
        # so dedup does drop the second copy of a redrive that was interrupted and repeated.
        # It is keyed for an encrypted body, or it would confirm a guess at that.
        secret = self._runtime.settings.encryption_keys.split(",")[:1] if encrypted else []
        headers[wire.ID] = digest(*secret, entry_id, hashlib.sha256(body).hexdigest(), length=32)
        copy.body = body
        limit = self._runtime.settings.max_body_bytes
        try:
            event_headers, data = wire.unwrapped(headers, body, limit)
            if inspect.isawaitable(payload := self._decode(data, event_headers)):
                await payload
        except Exception as error:
            raise InvalidMessage(
                f"The new body of {original!r} is invalid. {explain(error)}"
            ) from None
        if encrypted:
            self._runtime.keys.encrypt(self._topic.name, copy)
        else:
            await self.encrypt(copy)
        await self._runtime.publisher.fit(self._topic, copy, dry_run=self._dry_run)


@dataclasses.dataclass(eq=False, repr=False)
class DeadLetters:
    """From `Bus.dead_letters`. Listing and iterating consume nothing, and have no order."""

    _runtime: Callable[[], Runtime]
    _topic: str
    _group: str
    _decoder: Callable[[int], Decoder]

    async def __aiter__(self) -> AsyncIterator[DeadLetter]:
        # Some brokers hide entries for as long as a pass lasts, which would keep the loop's own
        # body from redriving or purging them. So the pass ends first, with the entries on disk.
        with tempfile.SpooledTemporaryFile(2**22) as spool:
            total = 0
            async with contextlib.aclosing(self._entries(_PAGE)) as entries:
                async for entry in entries:  # As stored, so that nothing is decrypted onto a disk.
                    pickle.dump((entry.body, entry.headers, entry.broker_id), spool)
                    total += 1
            spool.seek(0)
            for _ in range(total):
                body, headers, broker_id = pickle.load(spool)
                yield await self._with_body(Delivery(body, headers, broker_id=broker_id))

    async def redrive(
        self,
        ids: Iterable[str] | None = None,
        *,
        where: Where | None = None,
        rate: float | None = None,
        transform: Transform | None = None,
        dry_run: bool = False,
    ) -> int:
        """Send entries to this group again, with fresh attempts, and return how many.

        `ids` are message or entry ids, and `where` is a further test. `rate` is in messages a
        second. An entry is removed only after its copy has been confirmed.

        `transform` returns an entry's new body. If that differs, it is validated, and goes out
        with a new id and with the old one as `edited_from`. `dry_run` does all but the sending.
        """
        if rate is not None and not rate > 0:
            raise ConfigError(f"The rate of a redrive must be above zero, not {rate!r}.")
        runtime, run = self._runtime(), wire.new_id()
        queue, chosen = await self._queue(), self._chooser(ids, where)
        size = _PAGE if transform is None else _MENDED_PAGE
        size = size if rate is None else max(1, min(size, int(rate / 10)))
        decode = self._decoder(runtime.settings.max_body_bytes)
        mender = Mender(runtime, queue.group.topic, decode, dry_run)
        total, started, keys = 0, runtime.loop.time(), KeysAside(runtime, queue.group)
        async with runtime.side_queues.browse(queue, sending=not dry_run) as browser:
            while deliveries := await browser.next(size):
                # A worker whose clock is behind makes a new entry look old; the mark tells.
                page = [p for p in chosen(deliveries) if p[1].headers.get(wire.REDRIVE) != run]
                if not page:
                    continue
                copies = [_redriven(queue.group, *pair, run) for pair in page]
                if transform is not None:
                    try:
                        for (entry, _), copy in zip(page, copies, strict=True):
                            await mender.mend(entry, copy, transform)
                    except Exception as problem:
                        sent_before = 0 if dry_run else total
                        problem.add_note(f"The redrive stopped after {sent_before}; the rest stay.")
                        raise
                for copy in copies if runtime.keys else ():
                    await mender.encrypt(copy)
                if dry_run:
                    total += len(page)
                    continue
                if rate is not None:
                    await asyncio.sleep(started + total / rate - runtime.loop.time())
                errors = await self._send(queue.group, keys, page, copies)
                sent = [pair[1] for pair, error in zip(page, errors, strict=True) if not error]
                if sent:
                    await browser.remove(sent)
                total += len(sent)
                for copy, error in zip(copies, errors, strict=True):
                    if error is None:
                        runtime.telemetry.moved("redrive", self._topic, self._group, copy.headers)
                if failure := next(filter(None, errors), None):
                    raise type(failure)(
                        f"The redrive stopped after {total}; the rest stay. {failure}"
                    ) from failure
        return total

    async def purge(self, ids: Iterable[str] | None = None, *, where: Where | None = None) -> int:
        """Delete entries for good, and return how many. Takes `ids` and `where` like `redrive`."""
        chosen, total, queue = self._chooser(ids, where), 0, await self._queue()
        keys, ordered = KeysAside(self._runtime(), queue.group), queue.group.topic.ordered
        async with self._runtime().side_queues.browse(queue, sending=ordered) as browser:
            while deliveries := await browser.next(_PAGE):
                if page := chosen(deliveries):
                    await gather_all(keys.release(delivery, None) for _, delivery in page)
                    await browser.remove([delivery for _, delivery in page])
                    total += len(page)
        return total

    async def _send(
        self, group: GroupSpec, keys: KeysAside, page: _Page, copies: Sequence[Envelope]
    ) -> Sequence[UnibusError | None]:
        """A copy takes its dead letter's place if that holds a key, and otherwise goes last."""

        async def send(entry: Delivery, copy: Envelope) -> UnibusError | None:
            try:
                if not await keys.release(entry, copy):
                    return (await self._runtime().publisher.send(group, [copy]))[0]
            except UnibusError as error:
                return error
            return None

        if not any(wire.HOLDS in entry.headers for _, entry in page):
            return await self._runtime().publisher.send(group, copies)
        return await gather_all(map(send, (entry for _, entry in page), copies))

    def _read(self, delivery: Delivery) -> DeadLetter:
        return read_entry(delivery, self._topic, self._group, self._runtime().keys)

    async def _queue(self) -> SideQueue:
        return SideQueue(await self._runtime().group(self._topic, self._group))

    async def _entries(self, size: int) -> AsyncGenerator[Delivery, None]:
        async with self._runtime().side_queues.browse(await self._queue()) as browser:
            while deliveries := await browser.next(size):
                for delivery in deliveries:
                    yield delivery

    async def _with_body(self, delivery: Delivery) -> DeadLetter:
        """An entry with its body from the blob store, if it is there and can be had."""
        entry, blobs, keys = self._read(delivery), self._runtime().blobs, self._runtime().keys
        if blobs is not None and wire.BLOB in delivery.headers:
            with contextlib.suppress(UnibusError):
                stored = await blobs.fetch(delivery.headers)
                body = keys.readable(self._topic, delivery.headers, stored)
                return dataclasses.replace(entry, body=body)
        return entry

    def _chooser(
        self, ids: Iterable[str] | None, where: Where | None
    ) -> Callable[[Sequence[Delivery]], _Page]:
        """Picks the entries that are asked for, among those that exist at this moment."""
        ids = [ids] if isinstance(ids, str) else ids
        # A view is not copied: its keys may be on disk, and more than memory holds.
        wanted = ids if ids is None or isinstance(ids, KeysView) else set(ids)
        now = self._runtime().clock.now() + 0.001

        def is_chosen(entry: DeadLetter) -> bool:
            by_entry = wanted is not None and entry.entry_id in wanted
            asked = wanted is None or entry.id in wanted
            present = by_entry or (asked and entry.failed_at.timestamp() <= now)
            return present and (where is None or where(entry))

        return lambda page: [(entry, d) for d in page if is_chosen(entry := self._read(d))]

    # Last, because within the class this name hides the built-in.
    async def list(self, limit: int = 100, *, where: Where | None = None) -> list[DeadLetter]:
        """Up to `limit` entries, of those that pass `where`."""
        found: list[DeadLetter] = []
        if count(limit, "The limit", least=0):
            async with contextlib.aclosing(self._entries(min(limit, _PAGE))) as entries:
                async for delivery in entries:
                    entry = await self._with_body(delivery)
                    if where is None or where(entry):
                        found.append(entry)
                    if len(found) == limit:
                        break
        return found


def _redriven(group: GroupSpec, entry: DeadLetter, delivery: Delivery, run: str) -> Envelope:
    headers = wire.for_redrive(delivery.headers, run) | {wire.ID: entry.id}
    copy = copy_envelope(delivery.body, headers)
    if group.topic.ordered:
        copy.partition = partition_for(entry.key or "", group.topic.partitions)
    return copy
