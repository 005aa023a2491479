"""The open sockets that no driver watches, such as a paused one.

A forked child must close its copies of its parent's sockets, or a peer would not see the parent die. The child finds
most of them through the drivers' watches (`core/forks.py`), and finds the rest in this set.
"""

import os
import socket
import weakref
from typing import Final

unwatched: Final[weakref.WeakSet[socket.socket]] = weakref.WeakSet()


def _close_in_child() -> None:
    for sock in list(unwatched):
        sock.close()
    unwatched.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
