"""`make chaos ARGS="..."`. Exits with 1 if any run found a problem."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import localbrokers
from chaos import report
from chaos.faults import FAULTS
from chaos.sabotage import DEFECTS
from chaos.scenarios import SCENARIOS
from chaos.sites import BACKENDS, REAL_BROKERS, Site

_SHOWN = 10


def parse(arguments):
    parser = argparse.ArgumentParser(prog="chaos", description="Break things under unibus.")
    add = parser.add_argument
    add("backends", nargs="*", metavar="BACKEND", help=f"of {', '.join(BACKENDS)}; default: all")
    add("--scenario", choices=SCENARIOS, default="faults")
    add("--seed", type=int, default=1)
    add("--nodes", type=int, choices=(1, 3), default=1)
    add("--url-option", metavar="NAME=VALUE", help="added to the backend's URL")
    add("--messages", type=int, help="at least this many; default: 100,000, on sqs 3,000")
    add("--transfers", type=int, help="for bank; default: 10,000, on sqs 300")
    add("--rate", type=int, help="messages a second; default: 500, on sqs 20")
    add("--faults", type=int, default=50)
    add("--only", nargs="+", choices=FAULTS, metavar="FAULT", help=", ".join(FAULTS))
    add("--lease", type=int, default=2, help="seconds")
    add("--patience", type=float, default=90, help="seconds without progress that fail a run")
    add("--backlogs", type=int, nargs=2, help="two sizes; default: 20,000 and 200,000")
    add(
        "--outages",
        type=float,
        nargs="+",
        default=[30, 130],
        help="seconds; deploy takes the first",
    )
    add("--outage", type=float, default=300, help="for provider-outage, in seconds")
    add("--defect", choices=DEFECTS, help="break the adapter, to see the checker fail")
    add("--json", type=Path, metavar="FILE", help="write the results here too")
    add("--folder", type=Path, help="for histories and logs; default: the temporary folder")
    add("--keep", action="store_true", help="keep the histories and logs of runs that pass")
    options = parser.parse_args(arguments)
    possible = REAL_BROKERS if options.nodes > 1 else SCENARIOS[options.scenario].BACKENDS
    if wrong := [name for name in options.backends if name not in possible]:
        parser.error(f"this run works on {', '.join(possible)}, not on {', '.join(wrong)}")
    options.backends = options.backends or possible
    return options


def run(backend, options):
    # moto manages some tens of messages a second, and fewer as a queue grows.
    sizes = (3_000, 20, (200, 2_000)) if backend == "sqs" else (100_000, 500, (20_000, 200_000))
    options = argparse.Namespace(**vars(options))
    options.messages = options.messages or getattr(SCENARIOS[options.scenario], "MESSAGES", None)
    for name, default in zip(("messages", "rate", "backlogs"), sizes, strict=True):
        setattr(options, name, getattr(options, name) or default)
    folder = Path(tempfile.mkdtemp(prefix=f"unibus-chaos-{backend}-", dir=options.folder))
    print(f"{backend}: histories and logs are in {folder}", file=sys.stderr)
    with Site(backend, folder, nodes=options.nodes, seed=options.seed) as site:
        if options.url_option:
            site.url += ("&" if "?" in site.url else "?") + options.url_option
        result = SCENARIOS[options.scenario].run(site, folder, options)
        for node in site.broker.nodes if site.broker else ():
            shutil.copy(node.log, folder / f"broker{node.index}.log")
    print(f"{site.label}: {result.row}", file=sys.stderr)
    for problem in result.problems[:_SHOWN]:
        print(f"{site.label}: {problem}", file=sys.stderr)
    if len(result.problems) > _SHOWN:
        print(f"{site.label}: and {len(result.problems) - _SHOWN} more", file=sys.stderr)
    if not (result.problems or options.keep):
        shutil.rmtree(folder)
    return result


def main():
    # Before any process is forked, so that none can look for real AWS credentials.
    os.environ.update(localbrokers.AWS_ENV)
    options = parse(sys.argv[1:])
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # A setting from the shell would change what is measured.
    for name in [name for name in os.environ if name.startswith("UNIBUS_")]:
        del os.environ[name]
    results = [run(backend, options) for backend in options.backends]
    print(report.table(results))
    if options.json:
        options.json.write_text(report.as_json(options, results))
    return int(any(result.problems for result in results))


if __name__ == "__main__":
    sys.exit(main())
