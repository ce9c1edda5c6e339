"""Keeps what botocore logs on this adapter's threads free of secrets and floods.

At DEBUG it quotes signed requests and STS's answers. At WARNING it speaks up on every request for
as long as a credential refresh or a certificate check fails. It has no setting for either.
"""

import logging
import math
import threading
import time

from unibus.driver import filter_client_logs

THREAD_NAME = "unibus-sqs"
QUIET_SECONDS = 60

_warned_at: dict[str, float] = {}


def install() -> None:
    """Safe to repeat. The application's own use of boto3 is not affected."""
    for package in ("botocore", "urllib3"):
        filter_client_logs(package, _keep)


def _keep(record: logging.LogRecord) -> bool:
    if threading.current_thread().name != THREAD_NAME:
        return True
    if logging.getLogger("botocore").level == logging.DEBUG:  # Asked for by name.
        return True
    quiet_until = _warned_at.get(record.name, -math.inf) + QUIET_SECONDS
    if record.levelno < logging.WARNING or time.monotonic() < quiet_until:
        return False
    _warned_at[record.name] = time.monotonic()
    record.exc_info = None  # It holds whatever a credential process printed.
    return True
