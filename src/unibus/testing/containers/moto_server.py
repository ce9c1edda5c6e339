"""Run moto 5.2.7 with three corrections, without which it does not behave as AWS does.

1. A FIFO group is served from its first message, up to the first that is in flight. moto decides
   which groups are locked once per long poll, and resumes from the last message.
2. Queues and subscriptions change under a lock. In moto, deletes that overlap revive and drop
   messages, and a listing or a subscribe that overlaps a change can fail.
3. What SNS cannot deliver goes to the subscription's dead-letter queue. moto fails the publish.

They replace internals of that one version, and are for tests only.

This is a script for moto's own Python, inside its container. It must import nothing of unibus.
"""

import copy
import json
import logging
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import moto.server
from moto.sns.models import SNSBackend, Subscription
from moto.sqs import models
from moto.sqs.exceptions import QueueDoesNotExist

VERSION = "5.2.7"
TICK = 0.1  # How soon a waiting poll sees that a delay or a visibility timeout has run out.

changed = threading.Condition()
stock_publish = Subscription.publish


def locked(method: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with changed:
            changed.notify_all()
            return method(*args, **kwargs)

    return run


def available(queue: Any, count: int) -> list[Any]:
    now = time.time() * 1000
    oldest = now - queue.message_retention_period * 1000
    found, held = [], set()
    for message in queue._messages:
        if queue.fifo_queue and message.visible_at >= now:
            held.add(message.group_id)
        due = max(message.visible_at, message.delayed_until) < now
        if due and message.group_id not in held and message.sent_timestamp > oldest:
            found.append(message)
            if len(found) == count:
                break
    return found


def take(queue: Any, count: int, visibility: int, names: list[str]) -> list[Any]:
    taken = []
    for message in available(queue, count):
        target = queue.dead_letter_queue
        if target and message.approximate_receive_count >= queue.redrive_policy["maxReceiveCount"]:
            queue._messages.remove(message)
            target.add_message(message)
            continue
        message.mark_received(visibility_timeout=visibility)
        taken.append(copy.copy(message))
        models._filter_message_attributes(taken[-1], names)
    return taken


def receive_message(
    self: Any, name: str, count: int, wait: int, visibility: int, names: list[str] | None = None
) -> list[Any]:
    end = time.monotonic() + wait
    with changed:
        while True:
            taken = take(self.get_queue(name), count, visibility, names or [])
            if taken or time.monotonic() >= end:
                return taken
            changed.wait(TICK)


def publish(self: Any, *args: Any, **kwargs: Any) -> None:
    try:
        stock_publish(self, *args, **kwargs)
    except QueueDoesNotExist:
        if policy := self.attributes.get("RedrivePolicy"):
            redirected = copy.copy(self)
            redirected.endpoint = json.loads(policy)["deadLetterTargetArn"]
            with suppress(QueueDoesNotExist):
                stock_publish(redirected, *args, **kwargs)


def main() -> None:
    # The corrections replace moto's internals. On another version they could miss in silence.
    if moto.__version__.split(".")[:3] != VERSION.split("."):
        sys.exit(f"unibus corrects moto {VERSION} only, and this is moto {moto.__version__}.")
    backend: Any = models.SQSBackend
    subscription: Any = Subscription
    backend.receive_message = receive_message
    visibility = ("change_message_visibility", "change_message_visibility_batch")
    # Each walks or changes a table, of queues or subscriptions, that another request may be using.
    queues = ("create_queue", "delete_queue", "list_queues")
    for name in ("send_message", "delete_message", *visibility, *queues):
        setattr(backend, name, locked(getattr(backend, name)))
    listing = ("list_subscriptions", "list_subscriptions_by_topic")
    for name in ("subscribe", "unsubscribe", "delete_topic", *listing):
        setattr(SNSBackend, name, locked(getattr(SNSBackend, name)))
    subscription.publish = publish
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto.server.main()


if __name__ == "__main__":
    main()
