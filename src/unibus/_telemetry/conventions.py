"""The attributes' names: OpenTelemetry's messaging conventions, and unibus's own."""

SCHEMA_URL = "https://opentelemetry.io/schemas/1.44.0"

SYSTEM = "messaging.system"
SERVER_ADDRESS = "server.address"
SERVER_PORT = "server.port"
OPERATION_NAME = "messaging.operation.name"
OPERATION_TYPE = "messaging.operation.type"
DESTINATION = "messaging.destination.name"
PARTITION = "messaging.destination.partition.id"
GROUP = "messaging.consumer.group.name"
MESSAGE_ID = "messaging.message.id"
BATCH_COUNT = "messaging.batch.message_count"
EVENT_TYPE = "cloudevents.event_type"
ERROR_TYPE = "error.type"

NAMESPACE = "unibus.namespace"
KEY = "unibus.key"
ATTEMPT = "unibus.attempt"
OUTCOME = "unibus.outcome"
REASON = "unibus.reason"
STATE = "unibus.state"

DURATION_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
LATENCY_BUCKETS = (*DURATION_BUCKETS, 30, 60, 300, 900, 3600, 21_600, 86_400)
