"""PostgreSQL: a durable backend in the database that an application already has.

A publish is confirmed once its transaction has committed. A message is stored once, however many
groups there are. Deliveries are leased, and a worker whose lease has passed to another can no
longer settle it. On an ordered topic only the oldest message of each key is ever out.
"""

from unibus.driver import Adapter, Capabilities, Hints
from unibus_postgres.settings import PostgresOptions

ADAPTER = Adapter(
    name="postgres",
    transport="unibus_postgres.transport:PostgresTransport",
    options=PostgresOptions,
    requirement="unibus[postgres]",
    capabilities=Capabilities(
        max_message_bytes=16 * 2**20,
        keys_aside="in place",
        max_sends=2,
        ordered_batches=True,
        priorities=True,
        replay=True,
        early_messages=True,
        count_lag=0,
    ),
    hints=Hints(
        reach="Check the host and the port, and the server's listen_addresses.",
        login="Check the user, the password, the database's name and pg_hba.conf.",
        rights="Grant the right that the error names, or run the SQL of `unibus declare --plan`.",
    ),
)
