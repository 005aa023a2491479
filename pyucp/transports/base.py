"""What a transport is. It moves frames between workers, and knows nothing of UCP's protocols.

    Transport   one kind, such as tcp; lists the devices       uct_component
    Interface   one device, opened for one worker; receives    uct_iface
    Channel     one direction to one peer; sends               uct_ep
    Origin      the connection on which a frame came

Rules that every transport keeps:

- A channel is reliable and ordered.
- It calls up only from the driver, never from inside a call made to it. So a protocol is never re-entered.
- A send answers `OK` (gone; no completion is called), `INPROGRESS` (taken; the completion will be called,
  unless the channel fails or is closed first) or `NO_RESOURCE` (not taken). After `NO_RESOURCE` it refuses
  every send until it has called its owner's `on_room`.
- A frame for which there is room is not held back: its sender may compute for a long time before it makes progress.
- A lost peer is reported once to the channel's owner, and once for each origin to the receiver.
"""

import abc
import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, Final, Protocol, runtime_checkable

import attrs

from pyucp.base.errors import UcpError, Unsupported
from pyucp.base.status import Status
from pyucp.config.settings import Settings
from pyucp.config.syntax import INF
from pyucp.drivers.driver import Driver

if TYPE_CHECKING:
    from pyucp.transports.tag_list import TagList

AM_ID_COUNT = 32

Payload = bytes | memoryview
Completion = Callable[[], object]


class Capability(enum.IntFlag):
    """What an interface can do. The values are the bits of a version 1 worker address."""

    AM_BCOPY = 1 << 8
    PENDING = 1 << 9
    PUT_SHORT = 1 << 10
    PUT_BCOPY = 1 << 11
    PUT_ZCOPY = 1 << 12
    GET_SHORT = 1 << 13
    GET_BCOPY = 1 << 14
    GET_ZCOPY = 1 << 15
    CONNECT_TO_IFACE = 1 << 16
    CB_SYNC = 1 << 17
    CB_ASYNC = 1 << 18
    TAG_EAGER = 1 << 19
    TAG_RNDV = 1 << 20
    EVENT_RECV = 1 << 21
    ATOMIC32 = 1 << 30
    ATOMIC64 = 1 << 31

    ACTIVE_MESSAGES = AM_BCOPY | PENDING | CB_SYNC


_NO_CAPABILITY: Final = Capability(0)


class DeviceKind(enum.Enum):
    """Says which `UCX_*_DEVICES` setting chooses among a transport's devices."""

    NETWORK = "network"
    SHARED_MEMORY = "intra-node"
    SELF = "loopback"


class MemoryAccess(enum.Flag):
    """What a device's memory domain does for one-sided operations (`uct_md_attr`)."""

    NONE = 0
    REGISTERS = enum.auto()  # `Interface.register` takes any host memory
    ALLOCATES = enum.auto()  # `Transport.allocate` gives memory that it can reach
    NEEDS_KEY = enum.auto()  # a peer needs the region's key, and not only its address
    MAPS = enum.auto()  # `Channel.map` turns a key into local memory
    UNCHECKED = enum.auto()  # the target cannot hold a peer to its regions, so it serves rendezvous only


class SentData(enum.Enum):
    """Where the bytes of a completed send wait for their receiver, and so what they survive."""

    WITH_SENDER = enum.auto()  # They may need the sender's interface until a flush has completed.
    IN_SOCKET = enum.auto()  # They are in the kernel's TCP buffer, and arrive if the socket is kept open.
    WITH_RECEIVER = enum.auto()  # They are in the receiver's memory, and outlive the sending process.


@attrs.frozen(kw_only=True)
class Device:
    """One device of a transport, with its limits (bytes of header plus payload) and its costs."""

    transport: str
    name: str
    kind: DeviceKind
    capabilities: Capability
    max_short: int
    max_bcopy: int
    max_zcopy: int = 0  # 0: it cannot send from the user's buffer
    max_long: int = 0  # a longer frame that only pyucp peers take; by `am_zcopy` if there is one, else `am_send`
    max_access: int = INF  # the most in one put or get
    overhead: float  # seconds of CPU for one frame, at each end
    zcopy_overhead: float = 0.0  # seconds more for a frame sent from the user's buffer
    unexpected_copies: float = 0.0  # extra copies charged to data that may arrive before its receive
    latency: float  # seconds
    bandwidth: float  # bytes a second
    priority: int = 0
    exposed: bool = False  # other hosts can reach it, so it is opened only when the user asks
    memory: MemoryAccess = MemoryAccess.NONE
    peer_failure: bool = True  # libucp, too, will use it in error mode peer
    unstated: Capability = _NO_CAPABILITY  # those that its address leaves out, and only pyucp peers know of
    # If `peer_failure` is false, this is the assignment that makes it true, to be quoted in an error message.
    peer_failure_setting: str = ""
    # A closing worker waits for a flush, or not, according to where completed sends may still be.
    sent_data: SentData = SentData.WITH_SENDER
    # A peer can destroy its endpoint and leave the channel open, as libucp does, so wireup must send keepalives.
    needs_keepalive: bool = False
    # If this is false, the device serves as a link's `am` lane only, unless the user sets a number of rails.
    extra_lanes: bool = True
    # The device runs in virtual time, so selection charges nothing for the interpreter's work.
    virtual_time: bool = False
    # If libucp has the transport too, this gives the limits and costs that libucp assumes for the device.
    libucp_figures: Callable[["Device"], "Device"] | None = attrs.field(default=None, repr=False)

    def as_libucp_sees(self) -> "Device":
        """Return the device as `PYUCP_COST_PROFILE=libucp` scores it. One that libucp lacks keeps its own figures."""
        if self.libucp_figures is None:
            return self
        return self.libucp_figures(attrs.evolve(self, zcopy_overhead=0.0, max_long=0))

    def __str__(self) -> str:
        return f"{self.transport}/{self.name}"


class Origin(Protocol):
    """The connection on which a frame came. Origins are compared by identity.

    Any object with these two attributes will do. It gains a feature by having the members of `TrustedOrigin`,
    `DroppableOrigin`, `PausableOrigin` or `OriginWithCaveat` as well, and need not inherit from them.
    """

    @property
    def name(self) -> str:
        """The `name` of the channel at its other end."""

    @property
    def peer(self) -> str:
        """The sender, in words for an error message."""


@runtime_checkable
class TrustedOrigin(Origin, Protocol):
    """An origin that says who can write to it.

    A wireup message can name a process or a shared-memory segment. These are touched only if the message came from a
    trusted origin.
    """

    @property
    def trusted(self) -> bool:
        """Whether only this user's own processes can write to the origin."""


@runtime_checkable
class DroppableOrigin(Origin, Protocol):
    """An origin that can be disconnected without harm to the others."""

    def abandon(self, error: UcpError) -> None:
        """Drop the connection. This is how a peer learns that its wireup request will get no answer."""


@runtime_checkable
class OriginWithCaveat(Origin, Protocol):
    """An origin that has something to add when `explain()` describes a receive that waits for its data."""

    @property
    def caveat(self) -> str:
        """The words to append to the explanation, starting with their own punctuation. They may be empty."""


@runtime_checkable
class PausableOrigin(Origin, Protocol):
    """An origin that can be left unread, which is the only way to hold back a sender that uses no credit.

    Neither `pause` nor `resume` calls up, and each may be repeated, or called after the origin is lost.
    """

    def pause(self) -> None:
        """Hand up no more frames, but for those already read. Nothing is lost, and the worker can still send and sleep.

        If the peer goes meanwhile, what it sent is handed up all the same, before the origin is reported lost.
        """

    def resume(self) -> None:
        """Hand up what waits in the next progress round, even if nothing new arrives."""

    def holds_up(self, channel: "Channel") -> bool:
        """Whether a pause may also stop the answers to what this worker sends on `channel`."""


@attrs.define(eq=False)
class Placement:
    """Where the payload of a frame that is still arriving should land."""

    header_size: int
    view: memoryview | None  # set to None if the buffer is taken back; the rest is then dropped
    on_landed: Completion  # called in place of the frame's handler


Handler = Callable[[memoryview, Origin], object]
"""Takes a frame, which is lent until it returns. `ProtocolError` tells the transport to drop that origin."""

MAX_HEADER_SIZE = 48
"""How much of a frame `Receiver.place` is shown, at least."""


class Receiver(Protocol):
    """The layer above, as an interface sees it."""

    @property
    def uuid(self) -> int:
        """The uuid of the worker, for an interface that checks it (`Interface.connect_to_worker`)."""

    @property
    def handlers(self) -> Sequence[Handler]:
        """One for each of the `AM_ID_COUNT` ids; fixed before any interface opens."""

    def place(self, am_id: int, head: memoryview, length: int, origin: Origin) -> Placement | None:
        """Shown the start of a frame of `length` bytes, perhaps name a destination. Asking is optional."""

    def on_origin_lost(self, origin: Origin, error: UcpError) -> None:
        """No more frames will come from `origin`."""


class ChannelOwner(Protocol):
    """The layer above, as a channel sees it."""

    def on_room(self) -> None:
        """The channel has connected, or takes sends again after `NO_RESOURCE`."""

    def fail(self, error: UcpError) -> None:
        """The channel is lost. `PeerClosed` says that the peer's worker closed in good order."""


@attrs.frozen
class Region:
    """Memory that peers may reach by `put` and `get`, given its address and key."""

    address: int
    key: bytes
    deregister: Callable[[], object]  # the memory is not touched after this
    # A transport that does a peer's puts in software may let them land in another buffer, even in mid-put.
    move_to: Callable[[memoryview], object] | None = None


@attrs.frozen
class Allocation:
    """Zeroed memory that a transport has made so that peers can reach it, and the region that it is."""

    view: memoryview
    region: Region


class Channel(abc.ABC):
    """Sends to one peer."""

    name: str  # unique among the channels of all workers that talk to each other
    connected: bool  # False until the peer has answered, where the transport has a handshake

    @abc.abstractmethod
    def am_send(self, am_id: int, header: bytes, payload: Payload, completion: Completion | None) -> Status:
        """Send header and payload as one frame, of at most `max_bcopy` bytes, by copy."""

    def am_zcopy(self, am_id: int, header: bytes, payload: Payload, completion: Completion) -> Status:
        """The same, up to `max_zcopy` bytes, borrowing the payload until the completion."""
        return self.am_send(am_id, header, payload, completion)

    def put(self, payload: Payload, address: int, key: bytes, completion: Completion) -> Status:
        """With `PUT_ZCOPY`: write to a peer's region, borrowing the payload. It is there once a flush completes.

        Answers as a send does. A range or right that the region lacks changes nothing, and fails the channel.
        If the system forbids the access, this raises `Unsupported`, and a rendezvous then goes by frames.
        """
        raise Unsupported(f"channel {self.name} cannot put")

    def get(self, view: memoryview, address: int, key: bytes, completion: Completion) -> Status:
        """With `GET_ZCOPY`: fill `view` from a peer's region by the completion. Answers and fails as `put` does."""
        raise Unsupported(f"channel {self.name} cannot get")

    def map(self, address: int, length: int, key: bytes) -> memoryview:
        """With `MemoryAccess.MAPS`: that range of a peer's region, as local memory.

        Raises `InvalidParam` for a range that the key does not cover, and `Unreachable` if it cannot be mapped.
        """
        raise Unsupported(f"channel {self.name} cannot map a peer's memory")

    def unmap(self, key: bytes) -> None:  # noqa: B027
        """Let go of whatever `map` has kept for that key. Views stay valid, and the key may be used again.

        The garbage collector calls this, so it may come in any thread, in the middle of another call, or after `close`.
        """

    def atomic(self, operation: str, size: int, value: int, compare: int, address: int, key: bytes) -> int:
        """With `ATOMIC32` or `ATOMIC64`: add, and, or, xor, swap or cswap, at once. Gives the old value."""
        raise Unsupported(f"channel {self.name} has no atomics")

    def tag_send(self, tag: int, am_id: int, header: bytes, payload: Payload, completion: Completion | None) -> Status:
        """With `TAG_EAGER`: a frame that the peer's `TagList` may match. With a completion it borrows the payload."""
        raise Unsupported(f"channel {self.name} sends no tagged frames")

    @abc.abstractmethod
    def flush(self, completion: Completion) -> Status:
        """Complete when the peer has handled all that was sent before. Answers as a send does."""

    @abc.abstractmethod
    def close(self, farewell: tuple[int, bytes] | None = None) -> None:
        """Give back every borrowed buffer and call up no more.

        Frames already taken still go out if they can, and after them the `farewell` (id, frame), room or not.
        """

    def peer_has_ended(self) -> bool:
        """With `MemoryAccess.UNCHECKED`: whether the peer is known to be unable ever to write to our memory again.

        The buffer of a failed receive is kept alive until this is true. It may be called after `close`.
        """
        return False

    @property
    def address(self) -> bytes:
        """What the peer passes to `connect_to`. Only for channels from `Interface.create_channel`."""
        raise Unsupported(f"channel {self.name} has no address of its own")

    def connect_to(self, device_address: bytes, channel_address: bytes) -> None:
        """Pair with the peer's channel. A malformed address raises `ProtocolError`."""
        raise Unsupported(f"channel {self.name} does not connect to another channel")


class Interface(abc.ABC):
    """One device, opened for one worker."""

    device: Device
    device_address: bytes
    address: bytes
    tag_list: "TagList | None" = None  # if the device matches tags

    @abc.abstractmethod
    def why_unreachable(self, device_address: bytes, interface_address: bytes) -> str | None:
        """Why a peer's interface of the same transport cannot be reached from here; None if it can."""

    def why_passed_over(self, offered: tuple[bytes, bytes], among: Sequence[tuple[bytes, bytes]]) -> str | None:
        """Why a reachable (device address, interface address) is not to be used, given all that the peer has."""
        return None

    def frame_limit(self, interface_address: bytes) -> int | None:
        """The largest frame that a reachable peer's interface takes, if the transport can tell."""
        return None

    def connect(self, device_address: bytes, interface_address: bytes, owner: ChannelOwner) -> Channel:
        """With `CONNECT_TO_IFACE`: a channel to a reachable interface. A failure goes to the owner, later."""
        raise Unsupported(f"{self.device} does not connect to an interface")

    def connect_to_worker(
        self, uuid: int, device_address: bytes, interface_address: bytes, owner: ChannelOwner, *, pyucp: bool
    ) -> Channel:
        """Connect as `connect` does, given also the peer's uuid and whether its address is marked as pyucp's.

        An address can outlive its worker and pass to another, as a tcp port does, but a uuid cannot. A transport that
        reuses addresses overrides this, and fails the channel with `Unreachable` if another worker answers.
        """
        return self.connect(device_address, interface_address, owner)

    def create_channel(self, owner: ChannelOwner) -> Channel:
        """A channel that refuses sends until `connect_to` has paired it with one of the peer's."""
        raise Unsupported(f"{self.device} does not connect channel to channel")

    def register(self, view: memoryview, *, writable: bool) -> Region:
        """Let peers `get` from a flat view of bytes, and `put` to it if `writable`. May raise `Unsupported`."""
        raise Unsupported(f"{self.device} has no put or get")

    def register_at(self, view: memoryview, address: int, *, writable: bool) -> Region:
        """The same, for a view that peers know by `address` already. Override it if addresses are made up."""
        region = self.register(view, writable=writable)
        if region.address != address:
            region.deregister()
            raise Unsupported(f"{self.device} cannot give a region the address {address:#x}")
        return region

    @abc.abstractmethod
    def close(self) -> None:
        """Drop every connection and release the device. Nothing is called up afterwards."""


class Transport(abc.ABC):
    """One kind of transport. Named in the `pyucp.transports` entry-point group; made once for a context."""

    name: ClassVar[str]
    on_request: ClassVar[bool] = False  # used only where `UCX_TLS` names it; `all` leaves it out

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abc.abstractmethod
    def devices(self) -> Sequence[Device]:
        """The devices of this machine. Raises `Unsupported`, with the reason, where the transport cannot work."""

    @abc.abstractmethod
    def open(self, device: Device, driver: Driver, receiver: Receiver) -> Interface:
        """Start receiving on one of `devices`."""

    def remark(self) -> str | None:
        """What keeps it from working in full on this machine, and the cure, for `pyucp info -d`."""
        return None

    def allocate(self, length: int) -> Allocation:
        """With `MemoryAccess.ALLOCATES`. Its key is good for every worker of the context. May raise `NoMemory`."""
        raise Unsupported(f"{self.name} allocates no memory")

    def register(self, device: Device, view: memoryview, address: int, *, writable: bool) -> Region:
        """`Interface.register_at` for memory that a user maps: its key is good for every worker of the context.

        Raises `Unsupported` if the device has no such keys. The target's worker then serves the accesses.
        """
        raise Unsupported(f"{device} registers no memory for a whole context")
