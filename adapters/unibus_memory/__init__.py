"""The in-memory backend, for tests and for pipelines within one process.

`memory://NAME` is one broker for the life of the process, shared by every bus with that URL, in
any thread. It keeps every promise that does not need a second process.
"""

from unibus.driver import Adapter, Capabilities, Service

ADAPTER = Adapter(
    name="memory",
    transport="unibus_memory.transport:MemoryTransport",
    service=lambda config, _: Service("memory"),
    capabilities=Capabilities(
        max_message_bytes=16 * 2**20,
        early_messages=True,
        persistent=False,
        keys_aside="in place",
        priorities=True,
        max_batch=1024,
        max_sends=1,
        ordered_batches=True,
        count_lag=0,
    ),
)
