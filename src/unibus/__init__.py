"""One publish/subscribe API over RabbitMQ, Kafka, NATS, SQS/SNS, SQLite and memory."""
