"""What AWS allows. Times are in seconds."""

BATCH = 10
ATTRIBUTES = 10

# For one message, and for a whole batch.
TOPIC_BYTES = 256 * 1024
QUEUE_BYTES = 1024 * 1024

MAX_DELAY = 900
MAX_VISIBILITY = 12 * 3600
MIN_RETENTION = 60
MAX_RETENTION = 14 * 86_400

# Hidden messages in one queue. The quota is "about 120,000", and a long poll past it is just empty.
IN_FLIGHT = 115_000
