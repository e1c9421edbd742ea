"""A lock that a forked child can take."""

import os
import threading
import weakref

_LOCKS: weakref.WeakSet["ForkSafeLock"] = weakref.WeakSet()


class ForkSafeLock:
    """It is reentrant. A child has only the thread that forked, so what any other thread held is free there."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _LOCKS.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def _free_if_orphaned(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


def _free_orphaned_locks() -> None:
    for lock in _LOCKS:
        lock._free_if_orphaned()


os.register_at_fork(after_in_child=_free_orphaned_locks)
