"""Results, as a Markdown table and as JSON."""

import json
import os
import platform
from dataclasses import dataclass, field


@dataclass
class Result:
    """One scenario on one backend. `row` is its line in the table; `details` go to JSON only."""

    row: dict
    problems: list
    details: dict = field(default_factory=dict)


def table(results):
    columns = list({column: None for result in results for column in result.row})
    rows = [[*columns, "Result"], ["---"] * (len(columns) + 1)]
    for result in results:
        cells = [_cell(result.row.get(column)) for column in columns]
        rows.append([*cells, "FAILED" if result.problems else "passed"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def as_json(options, results):
    machine = {
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "cores": os.cpu_count(),
        "load_average": os.getloadavg(),
    }
    runs = [{**r.row, "problems": r.problems, "details": r.details} for r in results]
    report = {"options": vars(options), "machine": machine, "runs": runs}
    return json.dumps(report, indent=2, default=str) + "\n"


def _cell(value):
    if isinstance(value, float):
        return f"{value:,.2f}"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else value
