"""Corrections to aiokafka that no argument or subclass can make.

Each replaces one of its names, and acts only in calls that have an owner (see `tasks`). The
application's own aiokafka clients get the original.
"""

from __future__ import annotations

import asyncio
import logging
import sys
from collections.abc import Callable, Coroutine
from functools import cache
from typing import Any

import aiokafka.client
import aiokafka.consumer.fetcher
import aiokafka.errors
import aiokafka.util
from aiokafka.consumer.fetcher import PartitionRecords
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.errors import KafkaConnectionError, KafkaError

from unibus.driver import filter_client_logs
from unibus_kafka.client import records
from unibus_kafka.client.tasks import ClientTasks, owner
from unibus_kafka.errors import InvalidRecordError

_log = logging.getLogger("unibus.kafka")

_Original = Callable[..., Any]


def install() -> None:
    """Safe to repeat."""
    _install_once()
    filter_client_logs("aiokafka", _keep)


@cache
def _install_once() -> None:
    create_task = aiokafka.util.create_task
    for name, module in list(sys.modules.items()):
        if name.startswith("aiokafka.") and getattr(module, "create_task", None) is create_task:
            _replace(module, "create_task", _create_task)
    _replace(GroupCoordinator, "_do_commit_offsets", _commit)
    _replace(GroupCoordinator, "_on_join_complete", _joined)
    _replace(aiokafka.client, "create_conn", connect)
    _replace(aiokafka.client, "MetadataRequest", _metadata_request)
    _replace(aiokafka.consumer.fetcher, "FetchRequest", _fetch_request)
    _replace(PartitionRecords, "_contains_abort_marker", _is_abort)
    _replace(aiokafka.consumer.fetcher, "MemoryRecords", records.fetched)
    _replace(PartitionRecords, "_unpack_records", records.unpack)
    _replace(aiokafka.errors, "for_code", _for_code)


def _replace(holder: object, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(holder, name)

    def either(*args: Any, **kwargs: Any) -> Any:
        if (tasks := owner()) is None:
            return original(*args, **kwargs)
        return replacement(tasks, original, *args, **kwargs)

    setattr(holder, name, either)


def _create_task(
    tasks: ClientTasks, original: _Original, coroutine: Coroutine[Any, Any, Any]
) -> asyncio.Task[Any]:
    # Besides needing an owner, a group's task reads attributes that are set after it is made, so
    # it fails under an eager task factory.
    return tasks.spawn(coroutine)


def _commit(tasks: ClientTasks, original: _Original, *args: Any) -> asyncio.Task[Any]:
    # A commit is shielded, in a task that would outlive the client and fail unheard.
    return tasks.spawn(original(*args))


def _joined(tasks: ClientTasks, original: _Original, coordinator: Any, *args: Any) -> Any:
    # A consumer tells neither its member id nor its generation, and cannot be asked to join again.
    tasks.group = coordinator
    return original(coordinator, *args)


async def connect(tasks: ClientTasks, create_conn: _Original, *args: Any, **kwargs: Any) -> Any:
    """Make a connection that ends with its owner."""
    if not tasks.stopped:
        connection = await create_conn(*args, **kwargs)
        if not tasks.stopped:
            tasks.adopt(connection)
            return connection
        connection.close()
    raise KafkaConnectionError("The client is closed")


def _metadata_request(tasks: ClientTasks, original: _Original, topics: list[str] | None) -> Any:
    # A client lets the broker create any topic that it asks about, such as one just deleted.
    return original(topics or tasks.topics, allow_auto_topic_creation=False)


def _fetch_request(
    tasks: ClientTasks, original: _Original, wait_ms: int, *args: Any, **kwargs: Any
) -> Any:
    # One setting cannot be both short, for a partition that waits its turn, and cheap when idle.
    wait_ms = round(tasks.fetch_wait() * 1000) if tasks.fetch_wait else wait_ms
    return original(wait_ms, *args, **kwargs)


def _is_abort(tasks: ClientTasks, original: _Original, *args: Any) -> bool:
    # Compaction can empty a transaction's marker (KAFKA-7467), and aiokafka cannot pass one.
    try:
        return bool(original(*args))
    except KafkaError:
        return False


def _for_code(tasks: ClientTasks, original: _Original, code: int) -> Any:
    # As an unknown error, a refusal could not be told from a write that may have been stored.
    return InvalidRecordError if code == InvalidRecordError.errno else original(code)


def _keep(record: logging.LogRecord) -> bool:
    if owner() is None:
        return True
    # aiokafka logs an error for each of its retries, and at DEBUG the password and the payloads.
    if record.levelno >= logging.WARNING:
        _log.debug("%s: %s", record.name, record.getMessage())
    return False
