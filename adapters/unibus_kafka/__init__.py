"""Apache Kafka, through aiokafka.

- A send is confirmed by every in-sync replica, through an idempotent producer.
- A group is a consumer group. Its committed offset never passes an unfinished record.
- Kafka has no delivery count, so each commit says which records the worker may hold. Whoever
  takes a partition over without a clean hand-over counts those as delivered once more.
- Retries wait in a topic of the group's own, with one partition for each length of wait.
- Dead letters are a compacted topic; removing one writes a tombstone.
- Topics are created explicitly or not at all, whatever `auto.create.topics.enable` says.
"""

from unibus.driver import Adapter, Capabilities, Hints, Service
from unibus_kafka.settings import MAX_MESSAGE_BYTES, KafkaOptions

__all__ = ["ADAPTER"]

ADAPTER = Adapter(
    name="kafka",
    transport="unibus_kafka.transport:KafkaTransport",
    service=lambda config, _: Service("kafka", *config.url.addresses(9092)[0]),
    capabilities=Capabilities(
        max_message_bytes=MAX_MESSAGE_BYTES,
        early_messages=True,
        existing_resources=True,
        keys_aside="journal",
        replay=True,
        max_batch=1024,
        max_sends=2,
        ordered_batches=True,
    ),
    options=KafkaOptions,
    requirement="unibus[kafka]",
    hints=Hints(
        reach="Every address in the brokers' advertised.listeners must be reachable from here too.",
        login="Check the user and password in the URL, and the SASL mechanism.",
        rights="Give the principal ACLs on the namespace's topics and groups (kafka-acls.sh).",
    ),
)
