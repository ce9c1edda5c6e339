"""The one correction to aiokafka that no argument or subclass can make, and its logging.

It starts tasks in constructors and loops, through `create_task`. That name is replaced, and acts
only in calls that have an owner (see `tasks`). The application's own clients get the original.
"""

import logging
import sys
from collections.abc import Coroutine
from typing import Any

from aiokafka.util import create_task

from unibus.driver import filter_client_logs
from unibus_kafka.client.tasks import owner

_log = logging.getLogger("unibus.kafka")


def install() -> None:
    """Safe to repeat."""
    for name, module in list(sys.modules.items()):
        if name.startswith("aiokafka.") and vars(module).get("create_task") is create_task:
            vars(module)["create_task"] = _create_task
    filter_client_logs("aiokafka", _keep)


def _create_task(coroutine: Coroutine[Any, Any, Any]) -> Any:
    # Besides needing an owner, a group's task reads attributes that are set after it is made, so
    # it fails under an eager task factory.
    return tasks.spawn(coroutine) if (tasks := owner()) else create_task(coroutine)


def _keep(record: logging.LogRecord) -> bool:
    if owner() is None:
        return True
    # aiokafka logs an error for each of its retries, and at DEBUG the password and the payloads.
    if record.levelno >= logging.WARNING:
        _log.debug("%s: %s", record.name, record.getMessage())
    return False
