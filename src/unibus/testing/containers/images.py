"""How each broker's official image is run. An image given in its place is run the same way."""

import os
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType

from unibus.errors import ConfigError

HOST = "127.0.0.1"


@dataclass(frozen=True)
class Recipe:
    """In `url` and `environment`, `{address}` stands for where the port is published."""

    image: str
    port: int
    url: str
    greetings: Mapping[bytes, bytes]
    """Requests, each with a pattern for the start of a ready broker's answer."""
    environment: Mapping[str, str] = field(default_factory=dict)
    entrypoint: tuple[str, ...] = ()
    command: tuple[str, ...] = ()
    files: Mapping[str, Path] = field(default_factory=dict)
    client_environment: Mapping[str, str] = field(default_factory=dict)
    caveat: str | None = None


def _aws_request(service: str, action: str) -> bytes:
    # moto takes the service from the credential's scope, and checks no signature.
    body = f"Action={action}"
    scope = f"testing/20200101/us-east-1/{service}/aws4_request"
    return (
        f"POST / HTTP/1.0\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n"
        "Content-Type: application/x-www-form-urlencoded\r\n"
        f"Authorization: AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders=, Signature=0\r\n"
        f"\r\n{body}"
    ).encode()


# Size, Metadata version 1, correlation id 7, no client id, no topics.
_KAFKA_METADATA = struct.pack(">ihhihi", 14, 3, 1, 7, -1, 0)

RECIPES = {
    "rabbitmq": Recipe(
        image="rabbitmq:4.2.5",
        port=5672,
        url="amqp://unibus:unibus@{address}/",
        greetings={b"AMQP\0\0\x09\x01": b".{7}\0\x0a\0\x0a"},  # connection.start
        environment={"RABBITMQ_DEFAULT_USER": "unibus", "RABBITMQ_DEFAULT_PASS": "unibus"},
    ),
    "kafka": Recipe(
        image="apache/kafka:4.4.0",
        port=9092,
        url="kafka://{address}",
        greetings={_KAFKA_METADATA: b".{4}\0\0\0\x07\0\0\0\x01"},  # One broker is listed.
        # One KAFKA_ variable makes the image drop its own settings, so these are complete.
        environment={
            "CLUSTER_ID": "dW5pYnVzLWNvbnRyYWN0cw",
            "KAFKA_NODE_ID": "1",
            "KAFKA_PROCESS_ROLES": "broker,controller",
            "KAFKA_CONTROLLER_QUORUM_VOTERS": "1@localhost:9093",
            "KAFKA_CONTROLLER_LISTENER_NAMES": "CONTROLLER",
            # The broker cannot reach itself at the published address.
            "KAFKA_INTER_BROKER_LISTENER_NAME": "INTERNAL",
            "KAFKA_LISTENERS": "PLAINTEXT://:9092,CONTROLLER://:9093,INTERNAL://:9094",
            "KAFKA_ADVERTISED_LISTENERS": "PLAINTEXT://{address},INTERNAL://localhost:9094",
            "KAFKA_LISTENER_SECURITY_PROTOCOL_MAP": (
                "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,INTERNAL:PLAINTEXT"
            ),
            "KAFKA_LOG_DIRS": "/var/lib/kafka/data",
            "KAFKA_AUTO_CREATE_TOPICS_ENABLE": "false",
            "KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR": "1",
            "KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS": "1",
            "KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR": "1",
            "KAFKA_TRANSACTION_STATE_LOG_MIN_ISR": "1",
            "KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS": "0",
            "KAFKA_GROUP_MIN_SESSION_TIMEOUT_MS": "500",
        },
    ),
    "nats": Recipe(
        image="nats:2.15.3",
        port=4222,
        url="nats://{address}",
        greetings={b"": b"INFO "},
        command=("--jetstream", "--store_dir", "/data"),
    ),
    "sqs": Recipe(
        image="motoserver/moto:5.2.7",
        port=5000,
        url="sqs://us-east-1?endpoint=http://{address}",
        # moto loads a service at its first request, which takes seconds.
        greetings={
            _aws_request("sqs", "ListQueues"): b"HTTP/1.. 200",
            _aws_request("sns", "ListTopics"): b"HTTP/1.. 200",
            _aws_request("sts", "GetCallerIdentity"): b"HTTP/1.. 200",
        },
        # Without -P, the image's folder /moto could be taken for the package.
        entrypoint=("python3", "-P", "/unibus_moto.py"),
        command=("-H", "0.0.0.0"),
        files={"/unibus_moto.py": Path(__file__).with_name("moto_server.py")},
        client_environment={
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_EC2_METADATA_DISABLED": "true",
        },
        caveat="a patched emulator (moto with three corrections), not AWS",
    ),
    "postgres": Recipe(
        image="postgres:18.6",
        port=5432,
        url="postgresql://postgres:postgres@{address}/postgres",
        greetings={b"\0\0\0\x17\0\3\0\0user\0postgres\0\0": b"R"},  # It asks for the password.
        environment={"POSTGRES_PASSWORD": "postgres"},
    ),
}

IMAGES: Mapping[str, str] = MappingProxyType({name: r.image for name, r in RECIPES.items()})
"""The default image of each broker."""


def choose_image(name: str, image: str | None = None) -> str:
    """The image asked for, or else the one in UNIBUS_TEST_<NAME>_IMAGE, or else the default."""
    if name not in RECIPES:
        raise ConfigError(f"There is no container for {name!r}. Choose from {', '.join(RECIPES)}.")
    return image or os.environ.get(f"UNIBUS_TEST_{name.upper()}_IMAGE") or IMAGES[name]
