"""What `make test-versions` and `make test-loops` run."""

import argparse
import os
import sys
import tempfile
import textwrap
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import localbrokers
from matrix.runs import LOOPS, Outcome, eager_python, on_lowest, on_version, under_loop

# The slowest come first, so that the others run beside them.
VERSIONS = {
    "localstack": "4.12.0",
    "kafka": "3.9.1",
    "rabbitmq": "3.13.7",
    "nats": "2.12.0",
    "elasticmq": "1.7.1",
}
BACKENDS = ("sqs", "kafka", "rabbitmq", "nats", "sqlite", "memory")
NOTES = {
    "localstack": "an emulator",
    "elasticmq": "an emulator; plain SQS",
    "sqs": "an emulator",
}

Rows = Mapping[tuple[str, str], Callable[[Sequence[str]], Outcome]]


def _with_broker(loop: str, backend: str, cases: Sequence[str]) -> Outcome:
    if backend in localbrokers.KINDS:
        with localbrokers.provide(backend) as url:
            return under_loop(loop, backend, url, cases)
    with tempfile.TemporaryDirectory() as folder:
        url = f"sqlite:///{folder}/bus.db" if backend == "sqlite" else "memory://"
        return under_loop(loop, backend, url, cases)


MATRICES: Mapping[str, Rows] = {
    "versions": {
        **{row: partial(on_version, *row) for row in VERSIONS.items()},
        **{(backend, "lowest"): partial(on_lowest, backend) for backend in BACKENDS[:4]},
    },
    "loops": {(b, loop): partial(_with_broker, loop, b) for b in BACKENDS for loop in LOOPS},
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m matrix", description=__doc__)
    parser.add_argument("matrix", choices=[*MATRICES, "install"])
    parser.add_argument("words", nargs="*", help="only rows with all of these, such as: kafka")
    parser.add_argument("-k", action="append", default=[], help="only cases with this in the name")
    parser.add_argument("-j", type=int, default=1 + (os.cpu_count() or 1), help="rows at a time")
    args = parser.parse_intermixed_args()
    if args.matrix == "install":
        eager_python()
        return 0
    every = MATRICES[args.matrix]
    rows = [row for row in every if set(args.words) <= set(row)]
    if not rows:
        parser.error(f"no row has all of these words. The rows: {', '.join(map(' '.join, every))}")

    def run(row: tuple[str, str]) -> Outcome:
        try:
            outcome = every[row](args.k)
        except (localbrokers.Unavailable, OSError) as error:
            outcome = Outcome(failed={"the run": str(error)})
        sys.stderr.write(f"{' '.join(row)}: {'FAILED' if outcome.failed else 'passed'}\n")
        return outcome

    print(f"Running {', '.join(map(' '.join, rows))}", file=sys.stderr)
    with ThreadPoolExecutor(max(1, args.j)) as pool:
        outcomes = dict(zip(rows, pool.map(run, rows), strict=True))
    print(report(outcomes))
    return 1 if any(outcome.failed for outcome in outcomes.values()) else 0


def report(outcomes: Mapping[tuple[str, str], Outcome]) -> str:
    details, form = [], "{:20}{:>7}{:>13}{:>8}{:>9}  {}"
    table = [form.format("", "PASSED", "UNSUPPORTED", "FAILED", "SECONDS", "")]
    for row, outcome in outcomes.items():
        name = " ".join(row)
        for verb, cases in ("raised Unsupported", outcome.unsupported), ("FAILED", outcome.failed):
            for case, text in cases.items():
                details.append(f"\n{name}: {case} {verb}\n{textwrap.indent(text, '    ')}")
        counts = outcome.passed, len(outcome.unsupported), len(outcome.failed)
        table.append(form.format(name, *counts, round(outcome.seconds), NOTES.get(row[0], "")))
    failed = [" ".join(row) for row, outcome in outcomes.items() if outcome.failed]
    verdict = f"FAILED: {', '.join(failed)}." if failed else "Nothing failed."
    return "\n".join([*details, "", *map(str.rstrip, table), verdict])


if __name__ == "__main__":
    sys.exit(main())
