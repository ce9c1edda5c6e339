"""Which other workers are alive, judged by this worker's own monotonic clock."""

import math
import time

from unibus._engine.state.entries import Heartbeat, Snapshot

MISSED_BEATS = 4
_WATCHERS = 3


class Peers:
    """A missing heartbeat counts only while this worker's own get through.

    Otherwise an alarm or an outage, which stops them all, would leave each worker believing that
    it is the only one.
    """

    def __init__(self, own_key: str, heartbeat: float) -> None:
        self.life = heartbeat * MISSED_BEATS
        self.live: dict[str, Heartbeat] = {}
        self.own: Heartbeat | None = None
        """This worker's entry, as the others see it."""
        self.skews: dict[str, float] = {}
        """By how many seconds each one's wall clock seems to be ahead."""
        self.rests_until = -math.inf
        """Till then this worker may leave it to others to compare clocks and remove the dead."""
        self._own_key, self._heartbeat = own_key, heartbeat
        self._heard: dict[str, tuple[Heartbeat, float]] = {}
        self._own_at = time.monotonic()
        self._in_touch_since = self._read_at = -math.inf

    @property
    def in_touch_for(self) -> float:
        """For how many more seconds it may assume that heartbeats get through."""
        return self._own_at + self.life / 2 - time.monotonic() if self.own else 0.0

    @property
    def sure(self) -> bool:
        """Whether every live worker has had the time to say so."""
        return self.in_touch_for > 0 and time.monotonic() - self._in_touch_since > self.life

    def long_dead(self) -> list[str]:
        limit = time.monotonic() - 2 * self.life
        return [key for key, (_, at) in self._heard.items() if at < limit] if self.sure else []

    def update(self, snapshot: Snapshot) -> None:
        now, beats = time.monotonic(), dict(snapshot.workers)
        if not snapshot.whole:
            # Whoever was not listened to must not be taken for dead.
            self.live, self.skews, self._heard = {}, {}, {}
            self._in_touch_since, self._read_at = now, -math.inf
            return
        self._rest(beats)
        if (own := beats.pop(self._own_key, None)) not in (None, self.own):
            if now - self._own_at > self.life / 2:
                self._in_touch_since = now
            self.own, self._own_at = own, now
        for key, beat in beats.items():
            if key not in self._heard or self._heard[key][0] != beat:
                ahead = beat.until - self.life - time.time()
                # The first read has only the writer's clock to go by.
                self._heard[key] = beat, now + (min(0, ahead) if self._read_at < 0 else 0)
                self.live[key] = beat
                self.skews[key] = ahead if now - self._read_at < self.life / 2 else 0.0
        self._read_at = now
        for key, (_, at) in list(self._heard.items()) if self.sure else ():
            if key not in beats or now - at > self.life:
                self.live.pop(key, None)
                self.skews.pop(key, None)
            if key not in beats:
                del self._heard[key]

    def _rest(self, beats: dict[str, Heartbeat]) -> None:
        """The first few by key watch the others. If all did, the cost would be their square."""
        now, self.rests_until = time.time(), -math.inf
        rank = sum(key < self._own_key and beat.until > now for key, beat in beats.items())
        if rank >= _WATCHERS and self._own_key in beats:
            # The next in line look again soonest, and all together at a rate that has a bound.
            self.rests_until = time.monotonic() + self._heartbeat * min(rank**2, 12 * len(beats))
