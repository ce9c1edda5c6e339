"""What the shared state tells one subscription to do."""

from __future__ import annotations

import math

from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.control.gates import Gate
from unibus._engine.control.pacing import Pacer
from unibus._engine.services import Services
from unibus._engine.state.entries import Role, Snapshot
from unibus._util.logs import log


class _Closed(Gate):
    fetching = False

    def opens_at(self) -> float:
        return math.inf


class Controls:
    def __init__(self, services: Services, dispatcher: Dispatcher) -> None:
        self.label = dispatcher.subscription.label
        self._warnings = services.warnings
        self._gates = dispatcher.gates
        self._pause, self._unread = _Closed(), _Closed()
        self._filters = dispatcher.filters
        self._pacer: Pacer | None = None
        self.awaited = False
        """Another worker may still skip what this one wants, as it has not heard of it yet."""
        if (rate := dispatcher.subscription.rate) is not None:
            self._pacer = Pacer(rate, services.clock)
            self._gates.add(self._pacer)

    @property
    def depends_on_others(self) -> bool:
        return self._pacer is not None or self._filters.own.selective

    def hold(self) -> None:
        """Start nothing until `release`: what the state says is not known yet."""
        self._gates.add(self._unread)

    def release(self) -> None:
        self._gates.remove(self._unread)

    def role(self) -> Role:
        demand = self._pacer.demand() if self._pacer else 0.0
        return Role(wants=self._filters.own, knows=sorted(self._filters.others), demand=demand)

    def apply(self, snapshot: Snapshot, own_key: str) -> None:
        roles = {key: worker.roles[self.label] for key, worker in snapshot.live(self.label).items()}
        own, wants = roles.pop(own_key, None), self._filters.own
        self._filters.learn(role.wants for role in roles.values())
        self.awaited = any(
            role.wants.selective and role.wants != wants and wants.digest() not in role.knows
            for role in roles.values()
        )
        demands = [role.demand for role in roles.values()]
        if self._pacer is not None and self._pacer.divide(own.demand if own else None, demands):
            self._gates.changed()
        label = self.label
        if snapshot.paused(label):
            self._gates.add(self._pause)
            text = f'The group is paused, until "unibus resume {label.replace("/", " ")}".'
            self._warnings.show(label, "paused", text)
        else:
            self._gates.remove(self._pause)
            if self._warnings.hide(label, "paused"):
                log.info("%s is resumed.", label)

    def close(self) -> None:
        for cause in ("paused", "filters"):
            self._warnings.hide(self.label, cause)
