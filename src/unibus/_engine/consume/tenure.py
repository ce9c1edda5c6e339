"""A worker's time as the owner of a partition that has keys aside, and so as its journal's writer.

Three rules keep a key's order through a kill or a freeze at any point:

- An original is acknowledged only after the entry with its copy has been confirmed while this
  worker surely owned the partition. So every later owner reads that entry.
- Earlier acknowledgements are made safe before each write, or a message that has run could come
  again behind the later ones that the write sets aside. So too the other way round: the entry that
  ends a key's time aside is confirmed before a later message of the key is acknowledged.
- One delivery, the **anchor**, stays unacknowledged. Through it this worker hears that the
  partition moves, and the next owner gets a delivery although nothing new has been published.
"""

import asyncio
import base64
import hashlib
import json
import math
import time
from collections.abc import Iterable, Sequence
from typing import Protocol

from unibus._codec import wire
from unibus._engine.keys.journal import CLOSED, LEFT, OPEN, PARTIAL, Entry, Reading
from unibus._engine.keys.notes import Note, is_order, order, read_order
from unibus._engine.keys.spool import Spool, line
from unibus.driver import BrokerError, Delivery, Envelope, wait_for

_LINGER = 1.0
"""For how many seconds a journal with nothing aside stays open, since opening it takes a pass."""
_BATCH = 0.05
"""For how long changes that nobody waits for gather, since a write costs more than a message."""
_ANCHOR_AGE = 60.0
"""An older anchor would show as the age of a backlog, and in the end run out by retention."""
_MAX_BUSY_BYTES = 256 * 2**20
"""Beyond this, the partition is read only as fast as the keys that are catching up allow."""


class Writer(Protocol):
    """What a tenure needs of its receiver, which describes each."""

    entry_bytes: int
    window: int
    asking: bool

    def now(self) -> float: ...

    def require_lease(self) -> None: ...

    def queue(self, tenure: "Tenure", key: str) -> None: ...

    def sweep(self, root: Entry) -> None: ...

    async def store(self, envelope: Envelope) -> None: ...

    async def settle(self, deliveries: Sequence[Delivery], *, ack: bool) -> None: ...

    async def flush_originals(self) -> None: ...


def key_of(delivery: Delivery) -> str:
    return delivery.headers.get(wire.KEY, "")


def _identity(delivery: Delivery) -> str | None:
    """The same only for deliveries of one message. Another producer's may have none."""
    headers = delivery.headers
    if delivery.broker_id is None and not (wire.ID in headers and wire.TIME in headers):
        return None
    names = (wire.ID, wire.SOURCE, wire.TIME, wire.REDRIVE, wire.KEY)
    text = repr((delivery.broker_id, *map(headers.get, names))).encode()
    return hashlib.blake2b(text + delivery.body, digest_size=10).hexdigest()


class Tenure:
    def __init__(self, writer: Writer, partition: int) -> None:
        self.partition, self.spool = partition, Spool()
        self.loaded = self.leaving = False
        self.arrivals: list[Delivery] = []
        """What has come while the journal is being read."""
        self.anchor: Delivery | None = None
        self.out: dict[str, Delivery] = {}
        """By key, the first message, while the dispatcher has it."""
        self.emptied: dict[str, int] = {}
        """Keys that have left the spool, each with the change that is yet to be confirmed."""
        self.changed = asyncio.Event()
        self._writer = writer
        self._lines: list[bytes] = []
        self._held: list[Delivery] = []
        """Originals to acknowledge once those lines are confirmed."""
        self._unacked: list[Delivery] = []
        self._tip, self._entries, self._renew_at = Entry(), 0, -math.inf
        self._changes = self._confirmed = 0
        self._awaited, self._token = 0, wire.new_id()
        """How many more deliveries can be a former owner's originals, which `seen` has to stop."""
        self._progress, self._over = asyncio.Event(), False

    @property
    def originals(self) -> list[Delivery]:
        return [*filter(None, [self.anchor]), *self._unacked, *self._held, *self.arrivals]

    @property
    def recalled(self) -> bool:
        return self.leaving or (self.anchor is not None and self.anchor.recalled)

    @property
    def working(self) -> bool:
        return not self.loaded or self._confirmed < self._changes or bool(self._held)

    @property
    def is_empty(self) -> bool:
        return not (self.spool.keys or self._awaited)

    @property
    def full(self) -> bool:
        dues = (backlog.due for backlog in self.spool.keys.values())
        return self.spool.weight > _MAX_BUSY_BYTES and min(dues) <= self._writer.now()

    # Changes, which take effect here at once and reach the broker with the next write

    def wants(self, delivery: Delivery) -> bool:
        """False if a new delivery is free to run."""
        self._awaited, keys, seen = max(0, self._awaited - 1), self.spool.keys, self.spool.seen
        return key_of(delivery) in keys or is_order(delivery) or _identity(delivery) in seen

    def take(self, delivery: Delivery) -> None:
        key, spool = key_of(delivery), self.spool
        if is_order(delivery):
            token, note = read_order(delivery)
            self._token = "" if token == self._token else self._token
            key = key if key in spool.keys else ""  # Messages with no key are one key.
            if note and key in spool.keys:
                old = Note.parse(spool.note(key)) if spool.note(key) else None
                if old and old.token == token and (old.holds or key not in self.out):
                    self.annotate(key, note.text(), note.due)
        self.hold(delivery, copy=not is_order(delivery) and _identity(delivery) not in spool.seen)

    def hold(self, delivery: Delivery, *, copy: bool = True) -> None:
        if copy:
            message = delivery.headers, base64.b64encode(delivery.body).decode(), delivery.broker_id
            self._change(line("add", key_of(delivery), data=json.dumps(message)))
        self._held.append(delivery)
        self.changed.set()

    def annotate(self, key: str, note: str, due: float) -> None:
        self._change(line("note", key, due, 1, 0, data=note))
        self._writer.queue(self, key)

    def give(self, key: str) -> Delivery:
        headers, body, broker_id = self.spool.first(key)
        backlog, note = self.spool.keys[key], self.spool.note(key)
        copy = Delivery(base64.b64decode(body), headers, backlog.count, self.partition, broker_id)
        copy.handle, copy.note, copy.holds_back = self, note, len(backlog) > 1
        self.out[key] = copy
        return copy

    def take_back(self, key: str, *, done: bool) -> None:
        del self.out[key]
        if done:
            self._change(line("done", key))
        if key not in self.spool.keys:
            self.emptied[key] = self._changes
        self._writer.queue(self, key)
        if self.recalled:
            self.changed.set()

    def _change(self, text: bytes) -> None:
        if not self._lines:
            asyncio.get_running_loop().call_later(_BATCH, self.changed.set)
        self._lines.append(self.spool.apply(text))
        self._changes += 1

    async def confirmed(self) -> None:
        """Return once every change so far is on the broker."""
        changes = self._changes
        while self._confirmed < changes:
            if self._over:
                raise BrokerError(f"This worker no longer has partition {self.partition}.")
            self.changed.set()
            self._progress.clear()
            await self._progress.wait()

    # Writing

    async def load(self, reading: Reading) -> bool:
        """Take the partition over. False if it has nothing aside, and is to have nothing."""
        tip, found = reading.tips.get(self.partition, Entry()), Spool()
        if tip.state == CLOSED and not self._lines:
            return False
        await reading.replay(self.partition, found)
        self._entries, inherited = len(reading.chain(self.partition)), len(found.seen)
        self._tip = tip._replace(epoch=tip.epoch + 1)
        self._check()
        if not found.keys:  # Standing alone, since a late close may let the older entries go.
            await self._write(found.snapshot(), OPEN, snapshot=True)
        elif tip.state == LEFT:
            await self._write([], OPEN)
        else:
            await self._write([found.apply(line("crash", self._writer.now()))], OPEN)
        if not found.keys.keys().isdisjoint(self.spool.keys):
            raise BrokerError(f"Another worker has had partition {self.partition} meanwhile.")
        self._replace_spool(found)
        self.loaded, self._awaited = True, self._writer.window * bool(inherited)
        return True

    async def keep(self) -> None:
        """Write until nothing is aside, or the partition is to move."""
        while True:
            self.changed.clear()
            await self._commit()
            if self.recalled:
                for delivery in [each for each in self.out.values() if not each.recalled]:
                    delivery.recall()
            elif not self.is_empty and time.monotonic() > self._renew_at:
                self._renew_at = math.inf  # Until it has come.
                await self._writer.store(order(self.partition, token=self._token))
            ending, awaited = not self.out and (self.recalled or not self.spool.keys), self._awaited
            patience = (0 if self.recalled else _LINGER) if ending else _ANCHOR_AGE / 4
            if await wait_for(self.changed, patience):
                continue
            # Its own order has come, and then nothing although there was room: so none is left.
            if patience and not self._token and self._writer.asking and self._awaited == awaited:
                self._awaited = 0
            if ending and (self.recalled or not self._awaited):
                return

    async def end(self) -> None:
        """Leave the partition to its next owner, once `keep` has returned."""
        await self._writer.settle(self._unacked, ack=True)
        self._unacked = []
        if not self.is_empty:
            await self._write([], LEFT)
        anchor, self.anchor = self.anchor, None
        await self._writer.settle([anchor] if anchor else [], ack=not self.spool.keys)
        if self.is_empty:
            await self._writer.flush_originals()
            await self._write([], CLOSED, snapshot=True)

    def close(self) -> None:
        self._over = True
        self._progress.set()
        self.spool.close()

    async def _commit(self) -> None:
        lines, self._lines, spool, changes = self._lines, [], self.spool, self._changes
        held, self._unacked, self._held = self._held, self._unacked + self._held, []
        self._choose_anchor()
        self._check()
        if lines:
            identities = map(_identity, filter(None, [*held, self.anchor]))
            lines.append(spool.apply(line("seen", *filter(None, identities))))
            # A new owner reads every entry, so they are kept in proportion to the messages.
            many = self._entries > 200 + spool.messages // 8 + spool.weight // 2**16
            snapshot = spool.snapshot() if many or spool.size > 3 * spool.weight + 2**22 else None
            await self._writer.flush_originals()
            if snapshot is None:
                await self._write(lines, OPEN)
            else:  # The spool's file has all that was ever aside, so it is made anew as well.
                fresh = Spool()
                await self._write(map(fresh.apply, snapshot), OPEN, snapshot=True)
                self._replace_spool(fresh)
        self._confirmed = changes
        self.emptied = {key: change for key, change in self.emptied.items() if change > changes}
        self._progress.set()
        if self._unacked and not self.full:
            await self._writer.settle(self._unacked, ack=True)
            self._unacked = []

    def _replace_spool(self, written: Spool) -> None:
        for text in self._lines:
            written.apply(text)
        self.spool.close()
        self.spool = written

    def _watch(self) -> None:
        """The adapter has lost or recalled an original."""
        if self.anchor is not None and self.anchor.lost:
            for delivery in list(self.out.values()):
                delivery.lose()
        self.changed.set()

    def _choose_anchor(self) -> None:
        """An order is best, since it can be delivered again with no harm, and holds nothing up."""
        orders = [each for each in self._unacked if is_order(each) and not read_order(each)[1]]
        if self._unacked and (orders or self.anchor is None):
            old, self.anchor = self.anchor, (orders or self._unacked)[-1]
            self._unacked.remove(self.anchor)
            self._unacked += filter(None, [old])
            self.anchor.anchor, self.anchor.watcher = True, self._watch
            if orders and self._renew_at == math.inf:
                self._renew_at = time.monotonic() + _ANCHOR_AGE
            for key in self.spool.keys if old is None else ():
                self._writer.queue(self, key)

    def _check(self) -> None:
        self._writer.require_lease()
        if any(delivery.lost for delivery in self.originals):
            raise BrokerError(f"The broker took partition {self.partition} back.")

    async def _write(self, lines: Iterable[bytes], state: str, *, snapshot: bool = False) -> None:
        size, data = self._writer.entry_bytes, bytearray()
        tip, root = self._tip._replace(id="") if snapshot else self._tip, None

        async def append(state: str) -> None:
            nonlocal tip, root
            tip = Entry(tip.epoch, tip.number + 1, self.partition, state, wire.new_id(), tip.id)
            await self._writer.store(tip.envelope(bytes(data[:size])))
            root, self._entries = root or tip, self._entries + 1
            del data[:size]

        self._entries *= not snapshot
        for text in lines:
            data += text
            while len(data) > size:
                await append(PARTIAL)
        await append(state)
        self._check()
        self._tip = tip
        if snapshot and root is not None:
            self._writer.sweep(root)
