"""Look after Django's database connections around a handler, as Django does around a request.

Nothing here imports Django unless the application has.
"""

import contextlib
import sys
from collections.abc import Awaitable

from unibus._engine.steps.attempt import Call, CallStep


def check_connections(*, probe: bool) -> None:
    """Close this thread's connections that have failed or are past their `CONN_MAX_AGE`.

    `probe` tries those that are kept, whatever `CONN_HEALTH_CHECKS` says. Otherwise one message
    could spend all of its attempts on finding the dead connection of one thread after another.
    """
    if "django.db" not in sys.modules:
        return
    with contextlib.suppress(Exception):  # The handler's own query will say what is wrong.
        from django import conf, db

        for each in db.connections.all(initialized_only=True) if conf.settings.configured else ():
            with contextlib.suppress(db.Error):
                each.close_if_unusable_or_obsolete()
                if probe and each.connection is not None and not each.is_usable():
                    each.close()


def own_connections(inner: CallStep) -> CallStep:
    """Give a call's async queries a thread, and so connections, that end with it, as ASGI does.

    On the one thread that they share by default, closing would break another call's cursor.
    """

    async def isolated(call: Call) -> None:
        from asgiref.sync import SyncToAsync, ThreadSensitiveContext
        from django.db import connections

        async with ThreadSensitiveContext() as context:
            try:
                await inner(call)
            finally:
                # Not awaited: after a timeout, the thread may still be in the query.
                if thread := SyncToAsync.context_to_thread_executor.pop(context, None):
                    thread.submit(connections.close_all)
                    thread.shutdown(wait=False)

    def step(call: Call) -> Awaitable[None]:
        return isolated(call) if "django.db" in sys.modules else inner(call)

    return step
