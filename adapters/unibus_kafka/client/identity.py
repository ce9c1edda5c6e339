"""Telling a topic from an earlier one of its name.

Kafka gives each topic an id, from version 10 of the metadata request on. aiokafka stops at 5.
"""

import base64
from io import BytesIO
from typing import Any, NamedTuple

from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest_v4
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Schema

_TEXT, _NUMBERS = CompactString("utf-8"), CompactArray(Int32)
_NO_ID = bytes(16)


class Found(NamedTuple):
    """A topic that exists."""

    partitions: int
    identity: str
    """The ids of the cluster and of the topic. Empty if the broker has none."""


def counts_of(topics: dict[str, Found]) -> dict[str, int]:
    return {name: found.partitions for name, found in topics.items()}


def succeeds(identity: str, earlier: str) -> bool:
    """Whether a topic has replaced another. A mirror in another cluster has not."""
    cluster = identity.rpartition("/")[0]
    return bool(cluster) and identity != earlier and earlier.startswith(f"{cluster}/")


class _Uuid:
    @staticmethod
    def encode(value: bytes) -> bytes:
        return value

    @staticmethod
    def decode(data: BytesIO) -> bytes:
        return data.read(16)


def _fields(**fields: Any) -> Any:
    return Schema(*fields.items(), tagged_fields=())


class _Response(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 10
    _PARTITION = _fields(
        error_code=Int16,
        partition=Int32,
        leader=Int32,
        epoch=Int32,
        replicas=_NUMBERS,
        isr=_NUMBERS,
        offline=_NUMBERS,
    )
    _TOPIC = _fields(
        error_code=Int16,
        topic=_TEXT,
        id=_Uuid,
        internal=Boolean,
        partitions=CompactArray(_PARTITION),
        operations=Int32,
    )
    SCHEMA = _fields(
        throttle_time_ms=Int32,
        brokers=CompactArray(_fields(node=Int32, host=_TEXT, port=Int32, rack=_TEXT)),
        cluster_id=_TEXT,
        controller=Int32,
        topics=CompactArray(_TOPIC),
        operations=Int32,
    )


class _Request(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 10, _Response
    SCHEMA = _fields(
        topics=CompactArray(_fields(id=_Uuid, topic=_TEXT)),
        create=Boolean,
        cluster_operations=Boolean,
        topic_operations=Boolean,
    )


class LookUp(Request[MetadataRequest_v4 | _Request]):  # type: ignore[misc]
    """A metadata request that creates nothing. `topics_in` reads its answer."""

    API_KEY = 3

    def __init__(self, topics: list[str]) -> None:
        self._topics = topics

    def build(self, version: Any) -> Any:
        if version is _Request:
            return version([(_NO_ID, topic) for topic in self._topics], False, False, False)
        return version(self._topics, False)


def topics_in(answer: Any) -> list[tuple[int, str, Found]]:
    """The error code, the name and the rest of each topic."""
    if not isinstance(answer, _Response):
        return [(code, name, Found(len(parts), "")) for code, name, _, parts in answer.topics]
    return [
        (code, name, Found(len(parts), _identity(answer.cluster_id, id)))
        for code, name, id, _, parts, _ in answer.topics
    ]


def _identity(cluster: str | None, topic: bytes) -> str:
    # As Kafka's own tools spell it.
    spelled = base64.urlsafe_b64encode(topic).rstrip(b"=").decode()
    return f"{cluster}/{spelled}" if cluster and topic != _NO_ID else ""
