"""Keeps OpenTelemetry's instrumentation of botocore away from this adapter's requests.

It would make a trace of every poll, and it overwrites `traceparent` in each entry of a
PublishBatch with one span of its own. A batch holds messages of many traces, so no parent would
make that right. The core's own spans cover sending and handling.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from opentelemetry import context

from unibus.driver import Header

T = TypeVar("T")

# Instrumentations honour this key beside a private one of opentelemetry-api.
_SUPPRESSED = context.set_value("suppress_instrumentation", True, context.Context())


def end_chain(request: Any, **_: object) -> None:
    """Lambda drops a chain of about 16 invocations, which a long delay or some retries make."""
    if Header.NOT_BEFORE.encode() in request.body:
        del request.headers["X-Amzn-Trace-Id"]  # In Lambda, botocore adds it to every request.


def untraced(call: Callable[[], T]) -> T:
    token = context.attach(_SUPPRESSED)
    try:
        return call()
    finally:
        context.detach(token)
