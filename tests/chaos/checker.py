"""Judges a history. Knows nothing of unibus, and imports nothing but the standard library.

    send        topic, ids, keys   A publish begins. `keys` only on an ordered topic, and `delay`
                                   if there is one.
    confirmed   ids                How it ended; also `refused` and `unknown`.
    start       run, id, attempt   A handler begins. `run` is unique within its process.
    end         run, outcome       "ok", "retry", "dead" (its last failure), "held" (the same, but
                                   its key must wait), or "lost" (cancelled, or told that it lost
                                   its lease). Missing if the process died. A retry with `wait` is
                                   one whose wait and attempt must outlast its worker.
    holding     id                 An operator has found a dead letter that holds its key.
    releasing   id, how            The operator is about to "redrive", "mend" or "purge" it.
    buried      id, error          An entry that was purged, or found afterwards.
    fault       kind, began        Written when the fault is over. Optional: `severs`, the process
                                   that it may have cost its leases, or "*"; `kills`, the one
                                   that it killed; `ready`, when the restarted broker answered;
                                   `leader_lost`, when that was killed.
    rebalanced  topic, at          A Kafka group became stable.

One process publishes all messages of a key, and waits for each publish to end before the next.
"""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from dataclasses import dataclass, field

# A worker hears of a broken connection a moment after the broker does.
NOTICE = 0.5
# A worker that is cut off so soon after a failure may not have stored the retry yet.
STORING = 2.0


@dataclass(eq=False)
class Run:
    id: str
    by: str
    start: float
    attempt: int
    end: float | None = None
    outcome: str = "lost"
    wait: float = 0.0

    @property
    def settled(self):
        return self.outcome in ("ok", "dead")


@dataclass
class Sent:
    topic: str
    key: str | None
    at: float
    delay: float
    outcome: str = "unknown"


@dataclass
class Verdict:
    outcomes: Counter = field(default_factory=Counter)
    """How many publishes were confirmed, refused and unknown."""
    retries: int = 0
    dead_letters: int = 0
    blamed: int = 0
    """Dead letters whose handler never gave up: messages taken for the killers of a worker."""
    duplicates: int = 0
    excused_overlaps: int = 0
    long_retries: int = 0
    releases: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    resume: list = field(default_factory=list)
    resume_after_rebalance: list = field(default_factory=list)
    failover: list = field(default_factory=list)

    lost: list = field(default_factory=list)
    out_of_order: list = field(default_factory=list)
    overlaps: list = field(default_factory=list)
    unheld: list = field(default_factory=list)
    """Ran while a dead letter held its key."""
    early: list = field(default_factory=list)
    """Ran before its delay or its retry's wait was over, or with its attempt reset."""
    phantoms: list = field(default_factory=list)
    """Handled, although refused or never sent."""
    stalls: list = field(default_factory=list)
    """Faults that met no traffic, or after which none came back."""

    @property
    def violations(self):
        kinds = ("lost", "out_of_order", "overlaps", "unheld", "early", "phantoms", "stalls")
        return {kind: found for kind in kinds if (found := getattr(self, kind))}


class Facts:
    """A history, indexed."""

    def __init__(self, events):
        self.sent, self.buried, self.faults = {}, Counter(), []
        self.runs, self.runs_of = [], defaultdict(list)
        self.confirmations, self.rebalances = [], defaultdict(list)
        self.held, self.released = {}, {}
        """When each message's dead letter was first found, and when and how first released."""
        running, last_seen = {}, {}
        for event in sorted(events, key=lambda event: event["t"]):
            kind, at, by = event["e"], event["t"], event["by"]
            last_seen[by] = at
            if kind == "send":
                keys = event.get("keys") or [None] * len(event["ids"])
                for id, key in zip(event["ids"], keys, strict=True):
                    self.sent[id] = Sent(event["topic"], key, at, event.get("delay", 0))
            elif kind in ("confirmed", "refused"):
                for id in event["ids"]:
                    self.sent[id].outcome = kind
                if kind == "confirmed":
                    self.confirmations.append(at)
            elif kind == "start":
                run = running[by, event["run"]] = Run(event["id"], by, at, event["attempt"])
                self.runs.append(run)
                self.runs_of[run.id].append(run)
            elif kind == "end":
                run = running.pop((by, event["run"]))
                run.end, run.outcome, run.wait = at, event["outcome"], event.get("wait", 0)
            elif kind == "holding":
                self.held.setdefault(event["id"], at)
            elif kind == "releasing":
                self.released.setdefault(event["id"], (at, event["how"]))
            elif kind == "buried":
                self.buried[event["id"]] += 1
            elif kind == "fault":
                self.faults.append(event)
            elif kind == "rebalanced":
                self.rebalances[event["topic"]].append(event["at"])
        for run in running.values():
            run.end = last_seen[run.by]

    def settled_at(self, id):
        at, how = self.released.get(id, (None, None))
        ends = [run.end for run in self.runs_of[id] if run.settled] + [at] * (how == "purge")
        return min(ends, default=None)

    def cut_short(self, run):
        """Its worker was killed or cut off, perhaps before it had stored what came of it."""
        return any(
            {"*", run.by} & {fault.get("severs"), fault.get("kills")}
            and fault["began"] - STORING <= run.end
            and run.start <= fault["t"] + NOTICE
            for fault in self.faults
        )

    def lost_lease(self, run):
        """It was told so, or a fault cut it off and another process then got its message."""
        return run.outcome == "lost" or any(
            fault.get("severs") in ("*", run.by)
            and run.end >= fault["began"]
            and run.start <= fault["t"] + NOTICE
            and any(o.by != run.by and o.start >= fault["began"] for o in self.runs_of[run.id])
            for fault in self.faults
        )


def check(events):
    facts, verdict = Facts(events), Verdict()
    _account(facts, verdict)
    published, runs = defaultdict(list), defaultdict(list)
    for id, sent in facts.sent.items():
        if sent.key is not None:
            runs[sent.topic, sent.key] += facts.runs_of[id]
            # One whose outcome is unknown may be stored at any time, so it has no place. Nor has
            # one that went to the dead letters without its handler's word.
            blamed = id in facts.buried and facts.settled_at(id) is None
            if sent.outcome == "confirmed" and not blamed:
                published[sent.topic, sent.key].append(id)
    for key, of_key in runs.items():
        of_key.sort(key=lambda run: run.start)
        verdict.out_of_order += _overtakings(facts, published[key], of_key)
        verdict.out_of_order += _broken_repeats(facts, published[key], of_key)
        verdict.unheld += _despite_holds(facts, published[key], of_key)
        _overlaps(facts, of_key, verdict)
    verdict.early += _too_early(facts)
    verdict.long_retries = sum(run.wait > 0 for run in facts.runs)
    verdict.releases.update(how for _, how in facts.released.values())
    _recoveries(facts, verdict)
    return verdict


def _account(facts, verdict):
    for id, sent in facts.sent.items():
        outcomes = Counter(run.outcome for run in facts.runs_of[id])
        endings = outcomes["ok"] + facts.buried[id]
        verdict.outcomes[sent.outcome] += 1
        verdict.retries += outcomes["retry"]
        verdict.duplicates += max(0, endings - 1)
        verdict.dead_letters += id in facts.buried
        verdict.blamed += id in facts.buried and not (outcomes["dead"] or outcomes["held"])
        if sent.outcome == "confirmed" and not endings:
            verdict.lost.append(f"{id} was confirmed, but neither handled nor dead-lettered")
        if sent.outcome == "refused" and (outcomes or endings):
            verdict.phantoms.append(f"{id} was refused, yet delivered")
    strangers = {run.id for run in facts.runs}.union(facts.buried).difference(facts.sent)
    verdict.phantoms += [f"{id} was never sent, yet delivered" for id in sorted(strangers)]


def _overtakings(facts, published, runs):
    """No message begins before the one ahead of it is settled. Nothing excuses that."""
    ahead = dict(zip(published[1:], published, strict=False))
    for run in runs:
        if (earlier := ahead.pop(run.id, None)) is not None:
            settled = facts.settled_at(earlier)
            if settled is None or settled > run.start:
                yield f"{run.id} began in {run.by} before {earlier} was settled"


def _broken_repeats(facts, published, runs):
    """A key may go back, but must then pass every message again, up to where it had been."""
    published = [id for id in published if facts.released.get(id, (0, ""))[1] != "purge"]
    place = {id: number for number, id in enumerate(published)}
    at = furthest = -1
    for run in runs:
        if not run.settled or (number := place.get(run.id)) is None:
            continue
        if number != at + 1 and facts.lost_lease(run):
            continue
        if at < furthest and number > at + 1:
            yield f"{run.id} followed a repeat of {published[at]} in {run.by}, skipping the rest"
        at, furthest = number, max(furthest, number)
    if at < furthest:
        yield f"{published[at]} was repeated last, after {published[furthest]}"


def _despite_holds(facts, published, runs):
    for id in filter(facts.held.__contains__, published):
        until, _ = facts.released.get(id, (math.inf, None))
        for run in runs:
            if facts.held[id] < run.start < until and not facts.lost_lease(run):
                yield f"{run.id} began in {run.by} while the dead letter {id} held its key"


def _too_early(facts):
    for id, sent in facts.sent.items():
        due, attempt = sent.at + sent.delay, 0
        for run in facts.runs_of[id]:
            if run.start < due and not facts.lost_lease(run):
                yield f"{id} began in {run.by} {due - run.start:.2f} s before its time"
            elif run.attempt <= attempt and not facts.lost_lease(run):
                yield f"{id} began in {run.by} as attempt {run.attempt}, after attempt {attempt}"
            if run.wait and not facts.cut_short(run):
                due, attempt = run.end + run.wait, run.attempt
            elif run.settled or run.outcome == "held":  # A repeat or a redrive begins afresh.
                attempt = 0


def _overlaps(facts, runs, verdict):
    active = []
    for run in runs:
        active = [other for other in active if other.end > run.start]
        for other in active:
            if other.by != run.by and (facts.lost_lease(other) or facts.lost_lease(run)):
                verdict.excused_overlaps += 1
            else:
                verdict.overlaps.append(f"{run.id} in {run.by} ran beside {other.id} in {other.by}")
        active.append(run)


def _recoveries(facts, verdict):
    by_topic = {sent.topic: [] for sent in facts.sent.values()}
    for run in facts.runs:
        if run.id in facts.sent:
            by_topic[facts.sent[run.id].topic].append(run)

    def first_starts(since, sent_since=-math.inf):
        """For each topic, when a handler next began."""
        found = {}
        for topic, runs in by_topic.items():
            later = runs[bisect_left(runs, since, key=lambda run: run.start) :]
            starts = (run.start for run in later if facts.sent[run.id].at >= sent_since)
            found[topic] = next(starts, math.inf)
        return found

    calm_since = -math.inf
    for fault in facts.faults:
        kind, began = fault["kind"], fault["began"]
        verdict.faults[kind] += 1
        confirmed = any(calm_since <= at <= began for at in facts.confirmations)
        if not confirmed or max(first_starts(calm_since).values()) > began:
            verdict.stalls.append(f"{kind} at {began:.3f} met no traffic")
        calm_since = fault["t"]
        if math.inf in first_starts(calm_since).values():
            verdict.stalls.append(f"a topic never resumed after {kind} at {began:.3f}")
            continue
        if (ready := fault.get("ready")) is not None:
            starts = first_starts(ready)
            verdict.resume.append(max(starts.values()) - ready)
            if facts.rebalances:
                waits = [
                    start - max([ready, *(at for at in facts.rebalances[topic] if at <= start)])
                    for topic, start in starts.items()
                ]
                verdict.resume_after_rebalance.append(max(waits))
        if (killed := fault.get("leader_lost")) is not None:
            verdict.failover.append(max(first_starts(killed, killed).values()) - killed)
