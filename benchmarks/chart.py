"""The chart of docs/performance.md."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.contenders import LABELS
from benchmarks.targets import NAMES, Results
from benchmarks.work import BROKERS

_OURS, _OTHERS = "#1f6feb", "#aab2bd"


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    figure.suptitle("Client CPU per 256-byte message, in µs: median and range. Less is better.")
    for broker, pair in zip(BROKERS, figure.subplots(len(BROKERS), 2), strict=True):
        for case, axes in zip(("consume", "publish"), pair, strict=True):
            names = [name for name in LABELS if results.select(broker, name, case)]
            for place, name in enumerate(names):
                values = results.values(broker, name, case, "cpu_us")
                middle = results.median(broker, name, case)
                axes.barh(place, middle, color=_OURS if name == "unibus" else _OTHERS)
                axes.hlines(place, min(values), max(values), color="black", linewidth=1)
                axes.text(max(values), place, f" {middle:.0f}", va="center")
            axes.set_yticks(range(len(names)), [LABELS[name] for name in names])
            axes.set_title(f"{NAMES[broker]}, {case}", loc="left", fontsize=10, weight="bold")
            axes.invert_yaxis()
            axes.margins(x=0.12)
            axes.spines[["top", "right"]].set_visible(False)
    # The same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "unibus", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
