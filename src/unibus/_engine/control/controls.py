"""What the shared state tells one subscription to do."""

import math
from collections.abc import Callable

from unibus._engine.control.filters import Filters
from unibus._engine.control.gates import Gate, Gates
from unibus._engine.control.pacing import Pacer, from_sketch
from unibus._engine.control.peers import Peers
from unibus._engine.runtime import Consumer
from unibus._engine.state.entries import PROVISIONAL, Role, Snapshot
from unibus._util.logs import log


class _Shut(Gate):
    fetching = whole_batches = False

    def opens_at(self, ahead: int) -> float:
        return math.inf


class Controls:
    def __init__(
        self, consumer: Consumer, gates: Gates, filters: Filters, finished: Callable[[], int]
    ) -> None:
        runtime, subscription, _, _ = consumer
        self.label = subscription.label
        self.filters = filters
        self.rate = rate = subscription.rate
        self.pacer = Pacer(rate, runtime.clock) if rate and not subscription.per else None
        self.joined = False
        """The group has been found on the broker."""
        self.informed = False
        """The state has been read, or this deployment is known to have none."""
        self.awaited = False
        """Another worker may still skip what this one wants, as it has not heard of it yet."""
        self.last_tick = 0.0
        """Of a schedule: the latest that this worker knows to be finished."""
        self._conditions = runtime.conditions
        self._gates = gates
        self._finished = finished
        self._counted: tuple[float, int] | None = None
        self._pause, self._unread = _Shut(), _Shut()
        if self.pacer is not None:
            gates.add(self.pacer)

    def hold(self) -> None:
        """Start nothing until `release`, since the group may be paused."""
        self.filters.sure_until = -math.inf
        self._gates.add(self._unread)

    def release(self) -> None:
        if self.informed:
            self._gates.remove(self._unread)

    def do_without(self) -> None:
        """This deployment has no state, so it has no pause and no other filter."""
        if not self.informed:
            self.informed, self.filters.sure_until = True, math.inf

    def role(self) -> Role:
        demand = self.pacer.demand() if self.pacer else 0.0
        wants, knows, tick = self.filters.own, sorted(self.filters.others), self.last_tick
        tenants = self._gates.sketch()
        return Role(wants=wants, knows=knows, demand=demand, tenants=tenants, last_tick=tick)

    def throughput(self, now: float) -> float | None:
        """Messages finished in a second, since the previous call."""
        before, self._counted = self._counted, (now, self._finished())
        if before is None or now <= before[0]:
            return None
        return round((self._counted[1] - before[1]) / (now - before[0]), 3)

    def settles(self, snapshot: Snapshot) -> dict[str, str | None]:
        """A topic that has had a message keeps its settings."""
        key = PROVISIONAL + self.label.partition("/")[0]
        return {key: None} if key in snapshot.entries and self._finished() else {}

    def needs_workers(self, snapshot: Snapshot) -> bool:
        """Whether heartbeats matter: to a rate, a schedule, or a group with several filters."""
        alone = self.filters.recorded(snapshot) and len(snapshot.filters[self.label]) == 1
        return bool(self.rate or self.awaited or self.label in snapshot.schedules or not alone)

    def apply(self, snapshot: Snapshot, peers: Peers, sure_until: float) -> None:
        label, wants = self.label, self.filters.own
        roles = [beat.roles[label] for beat in peers.live.values() if label in beat.roles]
        self.filters.learn(snapshot, (role.wants for role in roles), sure_until)
        self.awaited = not self.filters.recorded(snapshot) or any(
            role.wants.selective and role.wants != wants and wants.digest() not in role.knows
            for role in roles
        )
        own = peers.own and peers.own.roles.get(label)
        if self.pacer is not None:
            demands = [role.demand for role in roles]
            if self.pacer.divide(own.demand if own else None, demands, peers.in_touch_for):
                self._gates.changed()
        elif self.rate:
            self._gates.sketches = [from_sketch(r.tenants if r else "") for r in (own, *roles)]
        self.last_tick = max(self.last_tick, snapshot.last_tick(label))
        if snapshot.paused(label):
            self._gates.add(self._pause)
            text = f'The group is paused, until "unibus resume {label.replace("/", " ")}".'
            self._conditions.show(label, "paused", text)
        else:
            self._gates.remove(self._pause)
            if self._conditions.hide(label, "paused"):
                log.info("%s is resumed.", label)
        self.informed = True

    def close(self) -> None:
        self._conditions.hide(self.label, "paused")
