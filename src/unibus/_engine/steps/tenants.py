"""A rate and a breaker for each tenant. What they refuse is put off, so nobody waits behind it."""

from collections import OrderedDict
from collections.abc import Callable, Collection
from itertools import islice

from unibus._engine.control.gates import Gates, TenantPacer, from_sketch, to_sketch
from unibus._engine.runtime import Consumer
from unibus._engine.steps.attempt import AT_GATE, Attempt, Begin, Dead, Outcome, Step, Wait
from unibus._engine.steps.breaker import Tenant
from unibus._telemetry.conventions import REASON
from unibus._util.logs import log
from unibus._util.text import describe_error
from unibus.driver import digest

_KEPT, _MAX_TENANTS, _CALM_AFTER = 10_000, 50_000, 60.0
_FULL = Wait("tenant", warning=f"New tenants wait, since {_MAX_TENANTS:,} have a limit in force.")


class Tenants:
    def __init__(self, consumer: Consumer, gates: Gates, begin: Begin) -> None:
        self._consumer, self._gates, self._policy = consumer, gates, consumer.subscription.breaker
        gates.sketch, gates.sketches = self._sketch, [from_sketch("")]
        self._begin, self._clock = begin, consumer.runtime.clock
        self._known: OrderedDict[int, Tenant] = OrderedDict()
        self._broken: dict[Tenant, None] = {}
        self._limited: dict[Tenant, TenantPacer] = {}

    def gate(self, per: Callable[..., object], call: Step) -> Step:
        """The last gate: nothing waits between it and the call, and only a call takes a token."""

        async def step(attempt: Attempt) -> Outcome:
            try:
                if not isinstance(name := per(attempt.message()), str):
                    raise TypeError(f"it must return a str, not {type(name).__name__}")
            except Exception as error:
                return Dead("invalid", f"NoTenant: per failed. {describe_error(error)}", error)
            if (tenant := self._find(name, attempt.confidential)) is None:
                return _FULL
            if tenant in self._broken and tenant.opens_at(0) > self._clock.monotonic():
                return self._put_off(tenant, tenant.book())
            if (pacer := tenant.pacer) and not pacer.admits(self._gates.sketches):
                self._limited[tenant], again = pacer, attempt.waiting_since("tenant") is not None
                return self._put_off(tenant, pacer.book(again=again))
            if not self._begin((attempt,)):
                return AT_GATE
            for gate in filter(None, (tenant, pacer)):
                gate.take()
            attempt.breaker = tenant if self._policy else None
            return await call(attempt)

        return step

    def _sketch(self) -> str:
        """What to tell the other workers. The operator hears of who is limited meanwhile."""
        calm = self._clock.monotonic() - _CALM_AFTER
        self._limited = {t: p for t, p in self._limited.items() if t.needed_until + p.memory > calm}
        self._show("rate", [tenant for tenant in self._limited if tenant.needed_until > calm])
        return to_sketch(self._limited.values())

    def _show(self, cause: str, tenants: Collection[Tenant]) -> None:
        runtime, subscription, topic, _ = self._consumer
        where = {**runtime.telemetry.attributes(topic.name, subscription.group), REASON: cause}
        runtime.telemetry.instruments.tenants[id(self), cause] = where, len(tenants)
        if names := ", ".join(tenant.label for tenant in islice(tenants, 5)):
            text = f"Tenants that wait for their {cause} ({len(tenants):,} in all): {names}."
            runtime.conditions.show(subscription.label, cause, text)
        else:
            runtime.conditions.hide(subscription.label, cause)

    def close(self) -> None:
        for cause in ("rate", "breaker"):
            self._show(cause, ())
            del self._consumer.runtime.telemetry.instruments.tenants[id(self), cause]

    def _tell(self, tenant: Tenant, broken: bool, text: str) -> None:
        (self._broken.setdefault if broken else self._broken.pop)(tenant, None)
        label, say = self._consumer.subscription.label, log.warning if broken else log.info
        say("%s: the breaker of tenant %s %s", label, tenant.label, text)
        self._show("breaker", self._broken)

    def _put_off(self, tenant: Tenant, until: float) -> Wait:
        tenant.needed_until = max(tenant.needed_until, until)
        # A message that waits in place must be back before its retention ends.
        longest = self._consumer.group.topic.retention / 2
        return Wait("tenant", min(max(0.01, until - self._clock.monotonic()), longest))

    def _find(self, name: str, confidential: bool) -> Tenant | None:
        known, hashed, now = self._known, int(digest(name), 16), self._clock.monotonic()
        for _ in range(4 if hashed not in known and len(known) >= _KEPT else 0):
            key, old = known.popitem(last=False)
            # A new bucket has a token, so one without is never forgotten.
            if old.needed_until > now or (old.pacer and old.pacer.opens_at(0) > now):
                known[key] = old
            elif old in self._broken:
                self._tell(old, False, "is forgotten, since no message has come for it.")
        if hashed in known or len(known) < _MAX_TENANTS:
            label = "(withheld)" if confidential else repr(name[:60])
            tenant = known.pop(hashed, None)  # To the back, so that a running one is not forgotten.
            known[hashed] = tenant or Tenant(self._consumer, self._gates, hashed, label, self._tell)
        return known.get(hashed)
