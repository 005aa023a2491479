"""Wraps one reliable datagram endpoint of libfabric, with the buffers that it sends from and receives into."""

import atexit
import ctypes
import mmap
import os
import signal
from collections import deque
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Final

from pyucp import UcpError
from pyucp_ofi import libfabric as fi

_RECEIVES: Final = 64
_SENDS: Final = 2048  # A few busy peers cannot hold so many slots, and a slot costs no memory until it is used.
_CONTEXT_SIZE: Final = 64  # A slot begins with the `fi_context2` that a provider may write to.

_unreleased: Final[dict[bytes, "Endpoint"]] = {}  # This finds endpoints by name, and keeps their buffers alive.


class Endpoint:
    """A libfabric endpoint that sends and receives whole messages, by copy.

    Messages come out in `inbox`, and failed sends in `failures`, as (destination, reason). A slot is known by its
    address, which is also the context of its operation, so a completion leads straight to its slot.
    """

    def __init__(self, offer: fi.Offer) -> None:
        self.inbox: deque[bytes] = deque()
        self.failures: deque[tuple[int, str]] = deque()
        self.sending: dict[int, int] = {}  # This gives the destination of each slot that is being sent.
        self.closed = False
        self._offer = offer
        self._pid = os.getpid()
        self._objects: list[int] = []  # These libfabric objects are closed in the reverse order.
        self._neighbours: set[Endpoint] = set()  # These shm endpoints of this process share mappings with this one.
        self._entry = fi.CqEntry()
        self._entry_address = ctypes.addressof(self._entry)
        stride = _CONTEXT_SIZE + offer.message_size
        self._slab = mmap.mmap(-1, (_RECEIVES + _SENDS) * stride, access=mmap.ACCESS_COPY)
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._slab))
        self._slots = range(self._base, self._base + len(self._slab), stride)
        self._first_send_slot = self._slots[_RECEIVES]
        self._unposted, self._free = list(self._slots[:_RECEIVES]), list(self._slots[_RECEIVES:])
        try:
            with fi.keeping_handlers([signal.SIGINT]):  # shm may keep the fatal signals, to remove its files.
                self._open(offer.info)
        except UcpError as error:
            self._release()
            raise UcpError(f"{offer.layers} cannot be opened on {offer.device}: {error}") from None
        _unreleased[self.name] = self
        self._post_receives()

    def _open(self, info: fi.Info) -> None:
        """Make and bind the fabric, domain, address vector, completion queue and endpoint."""
        fabric = self._make("fi_fabric", fi.library().fi_fabric, info.fabric_attr)
        domain = self._make("fi_domain", fi.method(fabric, "domain"), byref(info))
        vector = self._make("fi_av_open", fi.method(domain, "av_open"), byref(fi.AvAttr()))
        queue, self.fd = self._open_queue(domain)
        endpoint = self._make("fi_endpoint", fi.method(domain, "endpoint"), byref(info))
        fi.check(fi.method(endpoint, "bind")(vector, 0), "fi_ep_bind")
        fi.check(fi.method(endpoint, "bind")(queue, fi.FI_SEND | fi.FI_RECV), "fi_ep_bind")
        fi.check(fi.method(endpoint, "control")(fi.FI_ENABLE, None), "fi_enable")
        name, length = ctypes.create_string_buffer(200), c_size_t(200)
        fi.check(fi.method(endpoint, "getname")(name, byref(length)), "fi_getname")
        self.name = name.raw[: length.value]
        self._insert, self._try_wait = fi.method(vector, "av_insert"), fi.method(fabric, "trywait")
        self._send, self._receive = fi.method(endpoint, "send"), fi.method(endpoint, "recv")
        self._read, self._read_error = fi.method(queue, "cq_read"), fi.method(queue, "cq_readerr")
        self._queues = (c_void_p * 1)(queue)

    def _open_queue(self, domain: int) -> tuple[int, int | None]:
        """Open the completion queue, and give it with a descriptor to sleep on if the provider has one."""
        attributes = fi.CqAttr(size=2 * len(self._slots), format=fi.FI_CQ_FORMAT_MSG, wait_obj=fi.FI_WAIT_FD)
        if self._offer.has_descriptor:
            try:
                queue = self._make("fi_cq_open", fi.method(domain, "cq_open"), byref(attributes))
            except UcpError:
                pass
            else:
                fd = c_int()
                return queue, fd.value if fi.method(queue, "control")(fi.FI_GETWAIT, byref(fd)) == 0 else None
        attributes.wait_obj = fi.FI_WAIT_NONE
        return self._make("fi_cq_open", fi.method(domain, "cq_open"), byref(attributes)), None

    def _make(self, call: str, function: Callable[..., int], description: object) -> int:
        """Call a function that makes a libfabric object, and keep the object for `_release`."""
        made = c_void_p()
        fi.check(function(description, byref(made), None), call)
        assert made.value is not None
        self._objects.append(made.value)
        return made.value

    def insert(self, name: bytes) -> int:
        """Add a name to the address vector, and give the destination by which `send` knows it."""
        destination = c_uint64()
        if self.closed or self._insert(name, 1, byref(destination), 0, None) != 1:
            raise UcpError("libfabric's fi_av_insert refused its address")
        if self._offer.is_shared_memory and (neighbour := _unreleased.get(name)):
            self._neighbours.add(neighbour)
            neighbour._neighbours.add(self)
        return destination.value

    def send(self, destination: int, message: bytes) -> bool:
        """Send a message. Gives False if there is no room or no connection yet; then call `progress` and try again."""
        if not self._free or self.closed:
            return False
        slot = self._free.pop()
        start = slot - self._base + _CONTEXT_SIZE
        self._slab[start : start + len(message)] = message
        self.sending[slot] = destination
        if code := self._send(slot + _CONTEXT_SIZE, len(message), None, destination, slot):
            self._end_send(slot, 0 if code == -fi.FI_EAGAIN else code)
            return False
        self.progress()  # Some providers only queue a send, and the caller may not make progress for long.
        return True

    def progress(self) -> int:
        """Let the provider work, and take what it has completed. Calls nothing up."""
        entry, count = self._entry, 0
        while not self.closed and count < _RECEIVES:
            if not entry.op_context:  # An entry is left over if an exception cut the last call short.
                entry.err = 0
                code = self._read(self._entry_address, 1)
                if code == -fi.FI_EAVAIL:
                    entry.err_data_size = 0
                    code = self._read_error(self._entry_address, 0)
                if code <= 0:
                    break
            count += 1
            slot = entry.op_context
            if slot >= self._first_send_slot:
                entry.op_context = 0
                self._end_send(slot, entry.err)
            elif slot:
                start = slot - self._base + _CONTEXT_SIZE
                message = b"" if entry.err else self._slab[start : start + entry.len]
                entry.op_context = 0
                self.inbox.append(message)
                self._unposted.append(slot)
        if self._unposted:
            self._post_receives()
        return count

    def _end_send(self, slot: int, error: int) -> None:
        """Free the slot of a finished send, and note its error if it had one."""
        if (destination := self.sending.pop(slot, None)) is not None:
            self._free.append(slot)
            if error:
                self.failures.append((destination, fi.error_text(error)))

    def _post_receives(self) -> None:
        """Give the empty receive slots to libfabric. Any that it refuses wait for the next `progress`."""
        while self._unposted and not self.closed:
            slot = self._unposted.pop()
            if self._receive(slot + _CONTEXT_SIZE, self._offer.message_size, None, fi.FI_ADDR_UNSPEC, slot):
                self._unposted.append(slot)
                return

    def may_sleep(self) -> bool:
        """Say whether nothing is waiting, and `fd` will show what comes next (`fi_trywait`)."""
        return self.closed or self._try_wait(self._queues, 1) != -fi.FI_EAGAIN

    def close(self) -> None:
        """Close the endpoint. It is released only once its neighbours have closed, since they use its mappings."""
        self.closed = True
        for endpoint in (self, *self._neighbours):
            if endpoint.closed and all(neighbour.closed for neighbour in endpoint._neighbours):
                _unreleased.pop(endpoint.name, None)
                endpoint._release()

    def _release(self) -> None:
        while self._objects and self._pid == os.getpid():  # A forked child must leave its parent's objects alone.
            fi.method(self._objects.pop(), "close")()


@atexit.register
def _remove_files() -> None:
    """Remove the files of unclosed shm endpoints. They stay open, since another exit handler may be sending."""
    for endpoint in list(_unreleased.values()):
        if endpoint._offer.is_shared_memory and endpoint._pid == os.getpid():
            Path("/dev/shm", endpoint.name.rstrip(b"\0").decode().partition("://")[2]).unlink(missing_ok=True)
