"""An event loop on which time passes only when nothing else can happen, and then at once."""

import asyncio
import selectors
from unittest import mock


class World:
    """The clocks. Change `wall` to set the wall clock, as an operator or NTP would."""

    def __init__(self):
        self.now, self.wall = 1000.0, 1_800_000_000.0

    def run(self, main):
        """Run `main()` with `time.monotonic` and `time.time` replaced. It must use no thread."""
        world = self

        class Selector(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "Everything waits, and no timer is set."
                world.now += max(timeout, 1e-6)
                return []

        clocks = {
            "monotonic": lambda: self.now,
            "time": lambda: self.now + self.wall,
            "time_ns": lambda: int((self.now + self.wall) * 1e9),
        }
        with (
            mock.patch.multiple("time", **clocks),
            asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(Selector())) as runner,
        ):
            return runner.run(main())
