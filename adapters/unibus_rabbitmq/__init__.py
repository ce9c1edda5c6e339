"""RabbitMQ 3.13 to 4.3, over AMQP 0-9-1 alone: no plugin and no management API.

- A topic is a topic exchange and a group is a quorum queue. A send is confirmed once a majority of
  each queue's replicas has it on disk.
- A parked message waits in one of its group's own fixed-TTL queues, and comes back by at-least-once
  dead-lettering. A publish with a long delay goes round the queue that fresh messages are in.
- An ordered group has a queue for each partition, with one active consumer. That holds up to 256
  messages, and returns them only all together.
- No delivery limit or consumer timeout takes a message away. A delivery lasts as long as its
  connection, whose heartbeat follows the group's lease.
- What retention or an operator's policy removes from a group's queues is reported.
- With the option `stream`, a topic keeps its history, and a replay copies from there.
"""

from unibus.driver import Adapter, Capabilities, Hints, Service
from unibus_rabbitmq.settings import MAX_MESSAGE_BYTES, MAX_TTL, RabbitOptions, addresses

__all__ = ["ADAPTER"]

ADAPTER = Adapter(
    name="rabbitmq",
    transport="unibus_rabbitmq.transport:RabbitTransport",
    service=lambda config, _: Service("rabbitmq", *addresses(config)[0]),
    capabilities=Capabilities(
        max_message_bytes=MAX_MESSAGE_BYTES,
        early_messages=True,
        max_retention=MAX_TTL,
        existing_resources=True,
        keys_aside="journal",
        priorities=True,
        replay=True,
        browsing_hides=True,
        uncounted=frozenset({"in_flight"}),
    ),
    options=RabbitOptions,
    requirement="unibus[rabbitmq]",
    hints=Hints(
        reach="The usual ports are 5672, and 5671 with amqps://.",
        login="Check the user, password and virtual host in the URL, and percent-encode them.",
        rights="Give the user configure, write and read permissions (rabbitmqctl set_permissions).",
    ),
)
