"""The `cma` transport has the kernel copy between two processes, in one step (`src/uct/sm/scopy/cma`).

It carries no frames, and its target takes no part, so it serves rendezvous beside a transport that does.

    interface address   u32 pid. With bit 31 set, the pid namespace follows: as a u32 for libucp 1.22, and at
                        offset 8 for the older releases
    key                 none from libucp. From pyucp, the address and contents of a guard

A guard is a few bytes in the target that describe one region, and that are wiped when it is deregistered. A reader
fetches it before and after the data, so it never takes for the message a buffer that its sender has given up.
"""

import ctypes
import errno
import functools
import itertools
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Final

import attrs

from pyucp.base.errors import ConnectionReset, NoMemory, ProtocolError, UcpError, Unsupported
from pyucp.base.status import OK, Status
from pyucp.drivers.driver import Driver
from pyucp.transports.base import (
    Capability,
    Channel,
    ChannelOwner,
    Completion,
    Device,
    DeviceKind,
    Interface,
    MemoryAccess,
    Payload,
    Receiver,
    Region,
    SentData,
    Transport,
)
from pyucp.transports.locality import INODE, Locality
from pyucp.transports.pointers import address_of

YAMA_SCOPE: Final = Path("/proc/sys/kernel/yama/ptrace_scope")

_PID: Final = struct.Struct("<I")
_HAS_NAMESPACE: Final = 1 << 31
_OLD_ADDRESS_SIZE: Final = 16
# A guard holds a nonce, the region's address and length, and whether it is writable.
_GUARD: Final = struct.Struct("<QQQ?")
_KEY: Final = struct.Struct(f"<Q{_GUARD.size}s")

_PR_GET_DUMPABLE: Final = 3
_PR_SET_PTRACER: Final = 0x59616D61
_CAP_SYS_PTRACE: Final = 1 << 19

_Guard: Final = ctypes.c_char * _GUARD.size
# This packs a `struct iovec`. A ctypes object would cost as much as the call.
_vector: Final = struct.Struct("=QQ").pack

_DEVICE: Final = Device(
    transport="cma",
    name="memory",
    kind=DeviceKind.SHARED_MEMORY,
    capabilities=Capability.PUT_ZCOPY
    | Capability.GET_ZCOPY
    | Capability.PENDING
    | Capability.CONNECT_TO_IFACE
    | Capability.EVENT_RECV,
    max_short=0,
    max_bcopy=0,
    overhead=6e-6,
    latency=80e-9,
    bandwidth=10e9,
    memory=MemoryAccess.REGISTERS | MemoryAccess.UNCHECKED,
    peer_failure=False,
    sent_data=SentData.WITH_RECEIVER,
    libucp_figures=lambda device: attrs.evolve(device, overhead=500e-9, latency=80e-9, bandwidth=11145.0 * 2**20),
)


@functools.cache
def _system_call(name: str) -> Callable[..., int]:
    """Find a function of the C library. It is called without the GIL, so a long copy stops no other thread."""
    try:
        function = ctypes.CDLL(None, use_errno=True)[name]
    except (OSError, AttributeError):
        raise Unsupported(f"the C library has no {name}") from None
    function.restype = ctypes.c_long
    return function


_ONE: Final = ctypes.c_ulong(1)
_ZERO: Final = ctypes.c_ulong(0)


def _copy(call: str, pid: int, local: int, remote: int, length: int) -> None:
    """Copy `length` bytes by `process_vm_readv` or `process_vm_writev`, or raise `OSError`.

    It loops because the kernel stops short at 2 GiB, and at a page that it cannot reach.
    """
    function, done = _system_call(call), 0
    while done < length:
        left = length - done
        count = function(pid, _vector(local + done, left), _ONE, _vector(remote + done, left), _ONE, _ZERO)
        if count <= 0:
            code = ctypes.get_errno() if count else errno.EFAULT
            raise OSError(code, os.strerror(code))
        done += count


def _prctl(option: int, argument: int = 0) -> int:
    return ctypes.c_int(_system_call("prctl")(option, ctypes.c_long(argument), _ZERO, _ZERO, _ZERO)).value


def _yama_scope() -> int:
    """Give the ptrace scope of the Yama security module, as it applies to this process.

    At 0 a process may read another of the same user, at 1 it needs the other's consent, and above that it may not.
    """
    try:
        scope = int(YAMA_SCOPE.read_text())
    except (OSError, ValueError):
        return 0
    fields = dict(line.partition(":")[::2] for line in Path("/proc/self/status").read_text("latin-1").splitlines())
    # CAP_SYS_PTRACE overrides scopes 1 and 2. Peers are of this user, so they are assumed to have it if we do.
    return 0 if scope < 3 and int(fields["CapEff"], 16) & _CAP_SYS_PTRACE else scope


def _on_another_network(pid: int) -> bool:
    """Say whether a process is in another network namespace.

    Such a process stands for another host, as it does for posix, and a copy would bypass the link to it. A process that
    this one may not look at cannot be read either, and the first copy finds that out.
    """
    try:
        return not os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net")
    except OSError as error:
        if error.errno is None:  # A signal handler of the user's has raised it.
            raise
        return False


class CmaTransport(Transport):
    """The cross-memory attach transport, whose one device is `memory`."""

    name = "cma"

    @functools.cached_property
    def _here(self) -> Locality:
        return Locality.find()

    def devices(self) -> Sequence[Device]:
        """Offer the device if Yama allows it and a trial copy within this process works."""
        self._here  # noqa: B018 (raises where there is no such thing)
        if (scope := _yama_scope()) > 1:
            raise Unsupported(f"kernel.yama.ptrace_scope is {scope}, so no process may read another")
        trial = (ctypes.c_char * 2)()
        try:
            _copy("process_vm_readv", os.getpid(), ctypes.addressof(trial), ctypes.addressof(trial) + 1, 1)
        except OSError as error:
            raise Unsupported(f"the system refuses process_vm_readv: {error.strerror}") from None
        return [_DEVICE]

    def open(self, device: Device, driver: Driver, receiver: Receiver) -> Interface:
        return CmaInterface(device, self._here, self._become_readable())

    def remark(self) -> str | None:
        if _yama_scope() == 1 and not self.settings.cma_allow_ptrace:
            return _NEEDS_CONSENT
        return None

    def _become_readable(self) -> str | None:
        """Consent to being read, if the settings allow. Gives the reason if peers still may not read this process."""
        if _yama_scope() == 1 and self.settings.cma_allow_ptrace and _prctl(_PR_SET_PTRACER, -1):
            return f"prctl(PR_SET_PTRACER) failed: {os.strerror(ctypes.get_errno())}"
        return self.remark()


_NEEDS_CONSENT: Final = (
    "kernel.yama.ptrace_scope is 1, so peers may not read this process, and its large messages go in frames."
    " PYUCP_CMA_ALLOW_PTRACE=y lets any process of this user trace it"
)


class CmaInterface(Interface):
    """The cma device, opened for one worker. It receives nothing, and only keeps the guards of its regions."""

    def __init__(self, device: Device, here: Locality, why_unreadable: str | None) -> None:
        self.device = device
        self.device_address = here.device_address
        if here.pid_namespace is None:
            self.address = _PID.pack(os.getpid())
        else:
            self.address = struct.pack("<IIQ", os.getpid() | _HAS_NAMESPACE, here.pid_namespace, here.pid_namespace)
        self._here = here
        self._why_unreadable = why_unreadable
        self._guards: dict[int, ctypes.Array[ctypes.c_char]] = {}  # Each guard is keyed by its own address.
        self._name = f"cma {os.urandom(8).hex()}"
        self._numbers = itertools.count()
        self._nonces = itertools.count(int.from_bytes(os.urandom(8)) >> 1)

    def why_unreachable(self, device_address: bytes, interface_address: bytes) -> str | None:
        """Check that the peer is on this machine and in the same namespaces.

        No read is tried, since one side may be allowed where the other is not, and both must choose the same lanes.
        """
        try:
            (pid,) = _PID.unpack_from(interface_address)
            at = 8 if len(interface_address) >= _OLD_ADDRESS_SIZE else _PID.size
            namespace = INODE.unpack_from(interface_address, at)[0] if pid & _HAS_NAMESPACE else None
        except struct.error:
            return "its address is cut short"
        if reason := self._here.why_apart(device_address, namespace):
            return reason
        return "it is in another network namespace" if _on_another_network(pid & ~_HAS_NAMESPACE) else None

    def connect(self, device_address: bytes, interface_address: bytes, owner: ChannelOwner) -> Channel:
        (pid,) = _PID.unpack_from(interface_address)
        return CmaChannel(f"{self._name}#{next(self._numbers)}", pid & ~_HAS_NAMESPACE)

    def register(self, view: memoryview, *, writable: bool) -> Region:
        """Make a guard for the view, and a key that leads to the guard. The view is held until it is deregistered."""
        if self._why_unreadable is not None:
            raise Unsupported(self._why_unreadable)
        if _prctl(_PR_GET_DUMPABLE) != 1:
            raise Unsupported("this process is not dumpable, so peers may not read it")
        held, address = [view], address_of(view)
        contents = _GUARD.pack(next(self._nonces), address, len(view), writable)
        guard = _Guard.from_buffer_copy(contents)
        where = ctypes.addressof(guard)
        self._guards[where] = guard

        def deregister() -> None:
            guard.raw = bytes(_GUARD.size)
            self._guards.pop(where, None)
            held.clear()

        return Region(address, _KEY.pack(where, contents), deregister)

    def close(self) -> None:
        while self._guards:
            self._guards.popitem()[1].raw = bytes(_GUARD.size)


class CmaChannel(Channel):
    """Copies to and from one process.

    Each copy is done when its call returns. A copy that fails raises, and `Unsupported` means that the system refused
    it.
    """

    connected = True

    def __init__(self, name: str, pid: int) -> None:
        self.name = name
        self._pid = pid
        self._guard = _Guard()

    def am_send(self, am_id: int, header: bytes, payload: Payload, completion: Completion | None) -> Status:
        raise Unsupported("cma carries no frames")

    def get(self, view: memoryview, address: int, key: bytes, completion: Completion) -> Status:
        """Read the peer's buffer. The guard is checked afterwards too, in case it was taken back during the copy."""
        self._check_range(address, len(view), key, writing=False)
        self._check_guard(key)
        self._copy("process_vm_readv", address_of(view), address, len(view))
        self._check_guard(key)
        return OK

    def put(self, payload: Payload, address: int, key: bytes, completion: Completion) -> Status:
        """Write to the peer's buffer, if its guard shows that it is still registered."""
        view = memoryview(payload)
        self._check_range(address, len(view), key, writing=True)
        self._check_guard(key)
        self._copy("process_vm_writev", address_of(view), address, len(view))
        return OK

    def flush(self, completion: Completion) -> Status:
        return OK

    def close(self, farewell: tuple[int, bytes] | None = None) -> None:
        pass

    def peer_has_ended(self) -> bool:
        """Say whether the peer's process is gone. If its pid has been reused the answer is no, which is safe."""
        try:
            os.kill(self._pid, 0)
        except OSError as error:
            return error.errno == errno.ESRCH
        return False

    def _check_range(self, address: int, length: int, key: bytes, *, writing: bool) -> None:
        """Check an access against the region that a pyucp key describes. libucp gives no key to check against."""
        if not key:
            return
        if len(key) != _KEY.size:
            raise ProtocolError(f"a cma key has {len(key)} bytes, not {_KEY.size}")
        _, start, size, writable = _GUARD.unpack(key[-_GUARD.size :])
        if not start <= address <= start + size - length or (writing and not writable):
            raise ProtocolError(f"process {self._pid} has not offered {length} bytes at {address:#x} for that")

    def _check_guard(self, key: bytes) -> None:
        """Read the guard from the peer, and raise if its region has been deregistered."""
        if key:
            where, contents = _KEY.unpack(key)
            self._copy("process_vm_readv", ctypes.addressof(self._guard), where, _GUARD.size)
            if self._guard.raw != contents:
                raise ConnectionReset(f"process {self._pid} has taken its buffer back: it gave up the operation")

    def _copy(self, call: str, local: int, remote: int, length: int) -> None:
        try:
            _copy(call, self._pid, local, remote, length)
        except OSError as error:
            raise self._explain(call, error) from None

    def _explain(self, call: str, error: OSError) -> UcpError:
        """Turn the errno of a failed copy into an error that names the cause."""
        match error.errno:
            case errno.EPERM | errno.EACCES | errno.ENOSYS:
                return Unsupported(f"the system refuses {call} on process {self._pid}: {error.strerror}")
            case errno.ESRCH:
                return ConnectionReset(f"process {self._pid} ended before its buffer was copied")
            case errno.ENOMEM:
                return NoMemory(f"{call} on process {self._pid} ran out of memory")
        return ConnectionReset(f"{call} failed: {error.strerror}. Process {self._pid} may have freed its buffer")
