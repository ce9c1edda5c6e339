"""What every scenario with faults shares: following the history, waiting, and injecting."""

import random
import sys
import time
from collections import defaultdict

from chaos import faults
from chaos.history import Reader, Writer

BRAKE = "brake"
"""While this file exists publishers slow down, so that a busy machine grows no endless backlog."""

_BACKLOG_SECONDS = 10


class Stuck(Exception):
    """The run cannot go on. Its history is judged all the same."""


class Progress:
    """A running summary of the history, which paces the run. The verdict never rests on it."""

    def __init__(self):
        self.confirmed = 0
        self.confirmed_at = self.active_at = 0.0
        self.ready, self.working, self.trapped = set(), set(), set()
        self.outcomes = set()
        self.owners = {}
        """Who has last begun a message of each partition."""
        self.handled, self.given_up, self.purged = set(), set(), set()
        self.unhandled = set()
        """The confirmed messages that no handler has finished."""
        self._sent, self._running = {}, {}
        self._started_at, self._newest_started = defaultdict(float), defaultdict(float)
        self._topics = set()

    def add(self, event):
        kind, at, by = event["e"], event["t"], event["by"]
        if kind == "send":
            self._topics.add(event["topic"])
            self._sent.update(dict.fromkeys(event["ids"], (event["topic"], at)))
        elif kind == "confirmed":
            self.confirmed += len(event["ids"])
            self.confirmed_at = max(self.confirmed_at, at)
            self.unhandled.update(id for id in event["ids"] if id not in self.handled)
        elif kind == "start":
            self._running[by, event["run"]] = event["id"]
            self.working.add(by)
            self.owners[event.get("partition")] = by
            self.active_at = max(self.active_at, at)
            topic, sent_at = self._sent.get(event["id"], (None, 0.0))
            self._started_at[topic] = max(self._started_at[topic], at)
            self._newest_started[topic] = max(self._newest_started[topic], sent_at)
        elif kind == "end":
            id = self._running.pop((by, event["run"]))
            self.outcomes.add(event["outcome"])
            if event["outcome"] == "ok":
                self.handled.add(id)
                self.unhandled.discard(id)
            elif event["outcome"] == "dead":
                self.given_up.add(id)
        elif kind == "buried":
            self.given_up.add(event["id"])
            self.purged.add(event["id"])
        elif kind in ("ready", "trapped"):
            getattr(self, kind).add(by)

    def flowed_since(self, moment):
        """Whether a publish has been confirmed, and a handler has begun on every topic."""
        starts = (self._started_at[topic] for topic in self._topics)
        return min([self.confirmed_at, *starts]) > moment

    def carried_since(self, moment):
        """Whether a message that was published after `moment` has arrived on every topic."""
        return all(self._newest_started[topic] > moment for topic in self._topics)


class Stage:
    def __init__(self, site, fleet, folder, options):
        self.site, self.fleet, self.options = site, fleet, options
        self.random = random.Random(options.seed)
        self.history = Writer(folder, "stage")
        self.progress = Progress()
        self.events = []
        self._reader = Reader(folder)
        self._brake = folder / BRAKE

    def read(self):
        """Take in what has been written since the last call, and return it."""
        news = self._reader.news()
        self.events += news
        for event in news:
            self.progress.add(event)
        backlog = len(self.progress.unhandled) - len(self.progress.given_up)
        if backlog > _BACKLOG_SECONDS * self.options.rate:
            self._brake.touch()
        else:
            self._brake.unlink(missing_ok=True)
        return news

    def wait(self, condition, what, *, every=0.1, advance=lambda: None):
        """Raise `Stuck` if `options.patience` passes with no change in what `advance` returns."""
        mark, since = advance(), time.monotonic()
        while True:
            self.read()
            if surprises := self.fleet.surprises():
                raise Stuck("; ".join(surprises))
            if condition():
                return
            if (now := advance()) != mark:
                mark, since = now, time.monotonic()
            if time.monotonic() - since > self.options.patience:
                raise Stuck(f"waited {self.options.patience:g} s for {what}")
            time.sleep(every)

    def pick(self, role):
        """A member that is up. A worker must have handled something, or it would hold nothing."""
        up = self.progress.working if role == "worker" else self.progress.ready
        self.wait(lambda: any(m.name in up for m in self.fleet.serving(role)), f"a {role} at work")
        members = [member for member in self.fleet.serving(role) if member.name in up]
        return members[int(self.random.random() * len(members))]

    def inject_faults(self, kinds=faults.FAULTS):
        """Spread the faults over the messages, and let traffic return after each."""
        options, progress = self.options, self.progress
        names = faults.plan(self.site, options.faults, self.random, options.only, kinds)
        for number, name in enumerate(names, 1):
            self._await_traffic(options.messages * number // (len(names) + 1))
            began = time.monotonic()
            self.say(f"fault {number}/{len(names)} at {progress.confirmed} messages: {name}")
            details = kinds[name].inject(self) or {}
            self.history.write("fault", kind=name, began=began, **details)
        self._await_traffic(options.messages)

    def say(self, text):
        clock = f"{time.strftime('%H:%M:%S')} ({time.monotonic():.1f})"
        print(f"{clock} {self.site.label}: {text}", file=sys.stderr, flush=True)

    def _await_traffic(self, messages):
        progress, calm = self.progress, time.monotonic()
        self.wait(lambda: progress.flowed_since(calm), "traffic to return on every topic")
        self.wait(
            lambda: progress.confirmed >= messages,
            "publishes to be confirmed",
            advance=lambda: progress.confirmed,
        )
        # So that the next fault meets traffic that is flowing now.
        calm = time.monotonic()
        self.wait(lambda: progress.flowed_since(calm), "traffic to go on")
