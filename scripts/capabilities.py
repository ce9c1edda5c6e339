"""Write the tables of docs/capabilities.md from the built-in adapters' declarations."""

from __future__ import annotations

import importlib
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from unibus.driver import Adapter

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/capabilities.md"
MARK = "<!-- Everything below is written by scripts/capabilities.py. -->\n"


def _flag(value: bool) -> str:
    return "yes" if value else "no"


def _names(names: frozenset[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names)) or "none"


def _size(size: int) -> str:
    for unit, name in (2**20, "MiB"), (2**10, "KiB"):
        if size % unit == 0:
            return f"{size // unit:,} {name}"
    return f"{size:,} bytes"


def _ceiling(seconds: float | None) -> str:
    if seconds is None:
        return "no limit"
    for unit, name in (86_400, "days"), (3_600, "hours"):
        if seconds % unit == 0:
            return f"{seconds / unit:,.0f} {name}"
    return f"{seconds:,} s"


Rows = Mapping[str, tuple[str, Callable[[Any], str]]]
"""By field of `Capabilities`: what it means, and how its value is shown."""

FEATURES: Rows = {
    "persistent": ("Outlives the process, and is shared between processes", _flag),
    "ordering": ("`Topic(ordered=True)`", _flag),
    "keys_aside": (
        "How [a key waits](architecture.md#keys-that-are-aside) on the broker",
        lambda way: way or "no",
    ),
    "temporary_groups": ("Subscribing without a group, and request/reply", _flag),
    "priorities": ("`publish(priority=)`", _flag),
    "replay": ("`subscribe(start=)` and `bus.replay`", _flag),
    "early_messages": ("Keeping messages for a topic's first groups", _flag),
    "existing_resources": ("The setting `resources`", _flag),
}
LIMITS: Rows = {
    "max_message_bytes": ("Body and headers, by default", _size),
    "max_retention": ("Of messages and dead letters", _ceiling),
    "max_lease": ("Holding one delivery", _ceiling),
    "uncounted": ("Counts that `stats` gives as `None`", _names),
    "count_lag": ("How far the counts can lag", "{:g} s".format),
}
BATCHING: Rows = {
    "max_batch": ("Messages in one call to the adapter", "{:,}".format),
    "max_sends": ("Sends under way to one destination", str),
    "ordered_batches": ("One send can hold several messages of a key", _flag),
    "browsing_hides": ("Reading dead letters hides them from other readers", _flag),
    "min_batch": ("Messages that a busy worker or publisher gathers for one call", str),
    "linger": ("How long an acknowledgement may wait for others", "{:g} s".format),
}
SECTIONS = {"Features": FEATURES, "Limits": LIMITS, "Batching": BATCHING}


def built_in() -> list[Adapter]:
    """The adapters that this project registers, whatever else is installed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    targets = dict.fromkeys(project["entry-points"]["unibus.adapters"].values())
    places = (target.split(":") for target in targets)
    return [getattr(importlib.import_module(module), name) for module, name in places]


def page() -> str:
    """The page as it should be."""
    adapters = built_in()
    text = PAGE.read_text().partition(MARK)[0] + MARK
    for title, rows in SECTIONS.items():
        table = [["Field", "Meaning", *(adapter.name for adapter in adapters)]]
        table.append(["---"] * len(table[0]))
        for field, (meaning, show) in rows.items():
            values = (show(getattr(adapter.capabilities, field)) for adapter in adapters)
            table.append([f"`{field}`", meaning, *values])
        text += f"\n## {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in table)
    return text


if __name__ == "__main__":
    PAGE.write_text(page())
