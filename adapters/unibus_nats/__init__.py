"""NATS JetStream, 2.12 or later, on nats-py.

- A topic is a file stream that keeps messages by age, with three replicas on a cluster. A send is
  confirmed by the stream's leader, and a repeated one is dropped by its token.
- A group is a durable pull consumer, or on an ordered topic one for each partition. The lease is
  the consumer's `ack_wait`.
- An ordered partition has one owner, recorded in a stream of the group's, and up to 256 unfinished
  messages.
- A parked message is a schedule in the group's own retry stream: waiting takes no place in an ack
  window and is not counted as a delivery.
- A group remembers where it began, so a deleted consumer is restored with duplicates but no loss.
- A topic that is not durable is a core NATS subject, and its groups are queue groups.

See docs/backends/nats.md.
"""

from unibus.driver import Adapter, Capabilities, Hints, Service
from unibus_nats.settings import NatsOptions
from unibus_nats.wire import OVERHEAD

__all__ = ["ADAPTER"]

ADAPTER = Adapter(
    name="nats",
    transport="unibus_nats.transport:NatsTransport",
    service=lambda config, _: Service("nats", *config.url.addresses(4222)[0]),
    capabilities=Capabilities(
        max_message_bytes=2**20 - OVERHEAD,
        early_messages=True,
        existing_resources=True,
        keys_aside="journal",
        replay=True,
    ),
    options=NatsOptions,
    requirement="unibus[nats]",
    hints=Hints(
        reach="The usual port is 4222, and the server needs JetStream (nats-server -js).",
        login="Check the user and password, the token or the credentials file.",
        rights=(
            "Let the user publish to the namespace's subjects and $JS.>, and subscribe to _INBOX.>"
        ),
    ),
)
