"""What a case is, and how one is registered."""

import functools
import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from unibus.driver import Capabilities
from unibus.testing.contract.checks import check
from unibus.testing.contract.harness import NAMESPACE, PATIENCE, Harness

PROMISES: Mapping[int, str] = {
    1: "Accepted means stored",
    2: "Every group, one worker",
    3: "At least once",
    4: "Retries are durable and private",
    5: "Nothing is dropped",
    6: "Order by key, on request",
    7: "Slow is not dead",
    8: "Stop is clean",
    9: "It comes back, or says so",
    10: "What goes in comes out",
    11: "Duplicates are dropped, on request",
    12: "No silent downgrade",
}
"""Each promise's title, by its number."""

Body: TypeAlias = Callable[[Harness], Awaitable[None]]
B = TypeVar("B", bound=Callable[..., Awaitable[None]])


@dataclass(frozen=True)
class Case:
    """One behaviour that a backend must show."""

    promise: int
    name: str
    needs: tuple[str, ...]
    """Fields of `Capabilities` that must be set for the case to apply."""
    lacks: tuple[str, ...]
    """Fields of `Capabilities` that must not be."""
    alone: bool
    """The case must not share its event loop with another."""
    _body: Body = field(repr=False)
    posix: bool = False
    """The case forks, or sends a signal that a process can handle."""

    @property
    def skipped(self) -> str | None:
        """Why this system cannot run the case, if it cannot."""
        return "It needs fork and signals." if self.posix and not hasattr(os, "fork") else None

    @property
    def id(self) -> str:
        """Such as "p04-retry_later_spends_no_attempt"."""
        return f"p{self.promise:02}-{self.name}"

    def applies(self, capabilities: Capabilities) -> bool:
        """Whether a backend with these capabilities has to pass this case."""
        return all(getattr(capabilities, name) for name in self.needs) and not any(
            getattr(capabilities, name) for name in self.lacks
        )

    async def run(
        self,
        url: str,
        *,
        options: Mapping[str, Any] | None = None,
        namespace: str = NAMESPACE,
        patience: float = PATIENCE,
    ) -> str | None:
        """Run the case in a namespace of its own, and delete what it made, even if cancelled.

        The name of that namespace begins with `namespace`. `patience` is the seconds that any one
        wait may take; the case gets three times that, and at least 30 s.
        Raises `Broken` if the promise does not hold, or the error that the bus raised.

        If this server lacks what the case needs, as an old version may, then asking for that must
        raise `Unsupported`. The case checks this instead, and returns the server's reason.
        A case that is `skipped` only returns why.
        """
        if reason := self.skipped:
            return reason

        async def body(h: Harness) -> None:
            nonlocal reason
            lacks = h.server_lacks()
            if not (lacked := [name for name in self.needs if name in lacks]):
                return await self._body(h)
            reason = lacks[lacked[0]]
            refusals = [case for case in REGISTERED.values() if lacked[0] in case.lacks]
            check(refusals, f"A server cannot lack {lacked[0]}, since nothing can refuse it.")
            return await refusals[0]._body(h)

        await Harness(url, options or {}, patience, namespace).run(body)
        return reason


REGISTERED: dict[str, Case] = {}


def case(
    *needs: str,
    lacks: str | None = None,
    alone: bool = False,
    posix: bool = False,
    name: str | None = None,
    **arguments: object,
) -> Callable[[B], B]:
    """Say that a case is only for backends with the capabilities in `needs`, or how it must run.

    With `name`, register a further case instead: the same function, called with `arguments`.
    """

    def register(body: B) -> B:
        promise, own = int(body.__module__.rpartition(".p")[2][:2]), name or body.__name__
        run = functools.partial(body, **arguments)
        REGISTERED[own] = Case(promise, own, needs, (lacks,) if lacks else (), alone, run, posix)
        return body

    return register
