"""Holds a port's protection domain, and registers memory in it (`uct/ib/base/ib_md.c`).

The workers of a context share one, so that a key is good for all of them. It is open while anything uses it.
Registrations are not cached, since Python cannot see memory being unmapped.
"""

from __future__ import annotations

import ctypes
import threading
from typing import Any, Final

from pyucp.base.errors import NoMemory, UcpError, Unsupported
from pyucp.drivers.driver import logger
from pyucp.transports.base import Region
from pyucp.transports.pointers import address_of
from pyucp.transports.verbs import library, wire
from pyucp.transports.verbs.ports import Port

# The collector would destroy pyverbs' objects out of order, and crash. So they stay within reach until they are closed,
# even as the interpreter ends: a daemon thread may still use them, and the kernel frees them anyway.
_open_domains: Final[set[Domain]] = set()
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_open_domains))


class Domain:
    """A port's device context and protection domain (`uct_md_h`). Each `Queues` and each `Pin` is a user of it."""

    context: Any
    protection: Any

    def __init__(self, port: Port) -> None:
        self.port = port
        self.users: set[object] = set()
        self._lock = threading.RLock()
        self._has_warned = False

    def join(self, user: object) -> None:
        """Add a user. The first one opens the device."""
        with self._lock:
            if not self.users:
                verbs = library.load()
                with library.attempt(f"open {self.port.name}"):
                    self.context = verbs.Context(name=self.port.device)
                    self.protection = verbs.PD(self.context)
                _open_domains.add(self)
            self.users.add(user)

    def leave(self, user: object) -> None:
        """Remove a user. The last one closes the device."""
        with self._lock:
            if user in self.users:
                self.users.remove(user)
                if not self.users:
                    self.context.close()
                    _open_domains.remove(self)

    def expose(self, view: memoryview, *, writable: bool) -> Region:
        """Register memory for peers to access. If that raises `Unsupported`, the data goes by frames instead."""
        verbs = library.load()
        writing = verbs.IBV_ACCESS_LOCAL_WRITE | verbs.IBV_ACCESS_REMOTE_WRITE if writable else 0
        try:
            pin = Pin(self, view, verbs.IBV_ACCESS_REMOTE_READ | writing)
        except UcpError as error:
            self.warn_of_limit(error)
            raise Unsupported(str(error)) from None
        return Region(pin.address, wire.pack_key(pin.remote_key), pin.close)

    def warn_of_limit(self, error: UcpError) -> None:
        """Log, once, that the limit on locked memory has been reached."""
        if isinstance(error, NoMemory) and not self._has_warned:
            self._has_warned = True
            logger.warning("large transfers will be slow or may fail: %s", error)


class Pin:
    """A buffer that is registered where it lies, which pins its pages (`ibv_mr`)."""

    def __init__(self, domain: Domain, view: memoryview, access: int) -> None:
        if not view.nbytes:
            raise Unsupported("an empty buffer cannot be registered")
        self.address = address_of(view)
        self._domain = domain
        self._view: memoryview | None = view  # This keeps the buffer alive, which pyverbs does not.
        domain.join(self)
        try:
            with library.attempt(f"register {view.nbytes} bytes on {domain.port.name}"):
                self._region = library.load().MR(domain.protection, view.nbytes, access, address=self.address)
        except BaseException:
            domain.leave(self)
            raise
        self.local_key: int = self._region.lkey
        self.remote_key: int = self._region.rkey

    def close(self) -> None:
        """Deregister the buffer, and let go of it. This may be repeated."""
        self._region.close()
        self._view = None
        self._domain.leave(self)
