"""A scenario is a module with `BACKENDS` and `run(site, folder, options)`, giving a `Result`."""

from chaos import bank, bank_backlog, migration, migration_mirror
from chaos.scenarios import (
    deploy,
    faults,
    first_day,
    keys,
    long_outage,
    many_keys,
    memory,
    ordinary_day,
    provider_outage,
)

SCENARIOS = {
    "faults": faults,
    "deploy": deploy,
    "first-day": first_day,
    "keys": keys,
    "many-keys": many_keys,
    "long-outage": long_outage,
    "memory": memory,
    "ordinary-day": ordinary_day,
    "provider-outage": provider_outage,
    "bank": bank,
    "outbox-backlog": bank_backlog,
    "migration": migration,
    "mirror": migration_mirror,
}
