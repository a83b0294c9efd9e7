"""Locks that a fork waits for, so that the child never inherits a call that is half done."""

import os
import threading
import weakref

_locks: "weakref.WeakValueDictionary[object, threading.Lock]" = weakref.WeakValueDictionary()
_forking = threading.local()


def lock_that_delays_forks() -> threading.Lock:
    """Whoever holds one must not fork, nor wait for another of them."""
    _locks[object()] = lock = threading.Lock()
    return lock


def _take_all() -> None:
    _forking.held = []
    for reference in _locks.valuerefs():
        if lock := reference():
            lock.acquire()
            _forking.held.append(lock)


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
