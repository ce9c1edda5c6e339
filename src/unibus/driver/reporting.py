"""What an adapter tells the operator, and what it keeps its client library from logging."""

import logging
from collections.abc import Callable

from unibus.driver.model import GroupSpec, TopicSpec


class Notices:
    """For what is no failure of a call, yet must not go unseen. Call it on the event loop.

    The core gives each transport one that logs, counts and shows in `health().warnings`. This
    base class ignores everything.
    """

    def warn(self, about: TopicSpec | GroupSpec | None, cause: str, text: str) -> None:
        """Say that something deserves a look, until `clear`. None is the connection.

        `cause` is a fixed word that tells this warning from others. Repeating it logs nothing.
        """

    def clear(self, about: TopicSpec | GroupSpec | None, cause: str) -> None:
        """End a warning, if there is one."""

    def lost(self, group: GroupSpec, count: int | None, reason: str) -> None:
        """Say, once, that the broker removed messages before the group had handled them."""


def filter_client_logs(package: str, keep: Callable[[logging.LogRecord], bool]) -> None:
    """Have every logger of an imported client library ask `keep`. Safe to repeat; call at open.

    `keep` must pass the records of the application's own use of that library.
    """
    # A logger's filter does not apply to the records of its children.
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger) and name.partition(".")[0] == package:
            logger.addFilter(keep)
