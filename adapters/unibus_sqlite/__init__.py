"""SQLite: a durable backend for the processes of one machine.

A publish is confirmed once its transaction is on disk. A message is stored once, however many
groups there are, and stays until the last has finished with it and it has left the topic's
short history. Deliveries are leased, and a worker whose lease has passed to another can no longer
settle it. On an ordered topic only the oldest message of each key is ever out.
"""

from unibus.driver import Adapter, Capabilities, Hints
from unibus_sqlite.settings import SqliteOptions

ADAPTER = Adapter(
    name="sqlite",
    transport="unibus_sqlite.transport:SqliteTransport",
    options=SqliteOptions,
    # One send at a time: there is one writer, and what gathers meanwhile shares the next sync.
    capabilities=Capabilities(
        max_message_bytes=16 * 2**20,
        early_messages=True,
        keys_aside="in place",
        max_sends=1,
        ordered_batches=True,
        priorities=True,
        replay=True,
        count_lag=0,
    ),
    hints=Hints(
        storage="Check the path, that the file and its folder can be written, and the free space."
    ),
)
