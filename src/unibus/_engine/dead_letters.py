"""A group's dead letters."""

import asyncio
import contextlib
import dataclasses
import pickle
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, KeysView, Sequence
from typing import TypeAlias

from unibus._api.dead_letter import DeadLetter, read_entry
from unibus._codec import Decoder, wire
from unibus._engine.keys_aside import KeysAside
from unibus._engine.mending import Mender
from unibus._engine.publish.envelopes import copy_envelope
from unibus._engine.runtime import Runtime
from unibus._util.validators import count
from unibus.driver import Delivery, Envelope, GroupSpec, SideQueue, gather_all, partition_for
from unibus.errors import ConfigError, UnibusError

_PAGE = 100
_MENDED_PAGE = 10  # Each has its old body and its new one in memory, blobs too.


Where: TypeAlias = Callable[[DeadLetter], bool]
Transform: TypeAlias = Callable[[DeadLetter], bytes]
_Page: TypeAlias = list[tuple[DeadLetter, Delivery]]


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

        def choose(deliveries: Sequence[Delivery]) -> _Page:
            return [(entry, d) for d in deliveries if is_chosen(entry := self._read(d))]

        return choose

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
    copy = copy_envelope(
        delivery.body, wire.for_redrive(delivery.headers, run) | {wire.ID: entry.id}
    )
    if group.topic.ordered:
        copy.partition = partition_for(entry.key or "", group.topic.partitions)
    return copy
