"""The open sockets that no driver watches, such as a paused one.

A forked child lets go of its parent's connections, or they would outlive the parent. It finds the others by their
drivers' watches (`core/forks.py`), and these here.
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
