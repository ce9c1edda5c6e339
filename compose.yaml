# Brokers for development, as `unibus contract --container` runs them, on fixed loopback ports.
# docs/test-brokers.md has their URLs.
name: unibus

services:
  rabbitmq:
    image: ${UNIBUS_TEST_RABBITMQ_IMAGE:-rabbitmq:4.2.5}
    ports: ["127.0.0.1:5672:5672"]
    environment:
      RABBITMQ_DEFAULT_USER: unibus
      RABBITMQ_DEFAULT_PASS: unibus

  kafka:
    image: ${UNIBUS_TEST_KAFKA_IMAGE:-apache/kafka:4.4.0}
    ports: ["127.0.0.1:9092:9092"]
    environment:
      CLUSTER_ID: dW5pYnVzLWNvbnRyYWN0cw
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://:9093,INTERNAL://:9094
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://127.0.0.1:9092,INTERNAL://localhost:9094
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,INTERNAL:PLAINTEXT
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
      KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS: "500"

  nats:
    image: ${UNIBUS_TEST_NATS_IMAGE:-nats:2.15.3}
    ports: ["127.0.0.1:4222:4222"]
    command: ["--jetstream", "--store_dir", "/data"]

  # A patched emulator, not AWS: the script corrects moto, which otherwise breaks FIFO order.
  sqs:
    image: ${UNIBUS_TEST_SQS_IMAGE:-motoserver/moto:5.2.7}
    ports: ["127.0.0.1:5000:5000"]
    entrypoint: ["python3", "-P", "/unibus_moto.py"]
    command: ["-H", "0.0.0.0"]
    volumes: ["./src/unibus/testing/containers/moto_server.py:/unibus_moto.py:ro"]

  postgres:
    image: ${UNIBUS_TEST_POSTGRES_IMAGE:-postgres:18.6}
    ports: ["127.0.0.1:5432:5432"]
    environment:
      POSTGRES_PASSWORD: postgres
