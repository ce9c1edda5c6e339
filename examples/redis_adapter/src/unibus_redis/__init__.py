"""Redis Streams, on a single server: `redis://[USER:PASSWORD@]HOST[:6379][/DATABASE]`.

- A group is a stream of its own. A send adds the message to every group's stream in one script, and
  an acknowledgement deletes it there, so Redis holds only what is unfinished.
- A worker has one lease for all that it holds. When that runs out, other workers claim its entries.
- A parked message waits in a second stream until a worker finds it due and moves it.
"""

from unibus.driver import Adapter, Capabilities
from unibus_redis.settings import RedisOptions

ADAPTER = Adapter(
    name="redis",
    transport="unibus_redis.transport:RedisTransport",
    options=RedisOptions,
    # Redis takes far larger values, but it serves nobody else while a script copies them.
    capabilities=Capabilities(max_message_bytes=2**20, ordering=False, temporary_groups=False),
)
