"""Closing, for the moment of a fork, what a child must not inherit open."""

import os
import threading
import weakref
from abc import ABC, abstractmethod

_lock = threading.RLock()
_all: "weakref.WeakSet[ClosedAtFork]" = weakref.WeakSet()
_held: "list[ClosedAtFork]" = []


class ClosedAtFork(ABC):
    """Its owner holds `lock` while using it, and opens it again when it finds it suspended."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        with _lock:
            _all.add(self)

    @abstractmethod
    def suspend(self) -> None:
        """Close. Called from the thread that forks, with `lock` held. Never raises."""


def _before_fork() -> None:
    _lock.acquire()
    for each in list(_all):
        each.lock.acquire()
        _held.append(each)
        each.suspend()


def _after_fork() -> None:
    while _held:
        _held.pop().lock.release()
    _lock.release()


# Later hooks run earlier, and may need what this one stops, so the port imports it at once.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
