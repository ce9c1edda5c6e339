"""Keeps what botocore logs on this adapter's threads free of secrets and floods."""

from __future__ import annotations

import logging
import math
import threading
import time

from unibus_sqs.threads import THREAD_NAME

QUIET_SECONDS = 60

# At DEBUG these quote signed requests and STS's answers. At WARNING they speak up on every request
# for as long as a credential refresh or a certificate check fails.
_LOGGERS = (
    "botocore.auth",
    "botocore.credentials",
    "botocore.endpoint",
    "botocore.parsers",
    "urllib3.connection",
)


class _Discreet(logging.Filter):
    _warned_at = -math.inf

    def filter(self, record: logging.LogRecord) -> bool:
        if threading.current_thread().name != THREAD_NAME:
            return True
        if logging.getLogger("botocore").level == logging.DEBUG:  # Asked for by name.
            return True
        if record.levelno < logging.WARNING or time.monotonic() - self._warned_at < QUIET_SECONDS:
            return False
        self._warned_at = time.monotonic()
        record.exc_info = None  # It holds whatever a credential process printed.
        return True


_FILTERS = {name: _Discreet() for name in _LOGGERS}


def install() -> None:
    """Safe to repeat. The application's own use of boto3 is not affected."""
    for name, discreet in _FILTERS.items():
        logging.getLogger(name).addFilter(discreet)
