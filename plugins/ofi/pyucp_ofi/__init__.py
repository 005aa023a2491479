"""Provides libfabric transports for pyucp, built on its public interface alone.

Each interface opens one reliable datagram endpoint (FI_EP_RDM) of a libfabric provider. That delivers every message,
but it has no connections, may complete messages out of order, buffers without limit, and does not say when a peer has
handled a message or has died. pyucp's transport contract needs all of those, so this plug-in adds a small session
protocol of its own.

Two interfaces share one session, which carries all their channels in both directions. Each message starts with a token
that identifies and authenticates its sender, its sequence number, and the count of the other side's messages that have
been handled. The number restores order. The count limits how much a sender may have outstanding, and completes its
flushes. A timer finds dead peers: by a socket name on this machine, and by a probe with a time limit on another.

libfabric must be polled in order to send, but a transport may not call up from inside a send. So polling only fills a
queue, which the driver's poller empties.

Read the modules in this order:

    wire        addresses and headers
    channel     a channel, and the origin that it is at the other end
    peer        the ordered, windowed session with one other interface
    interface   one device: progress, sleep, and the peers that it knows
    presence    whether a peer on this machine still exists
    endpoint    one libfabric endpoint and its buffers
    libfabric   the ctypes binding

Every context imports this module, so it imports the others only once a transport is asked for its devices.
"""

import os
from collections.abc import Sequence

from pyucp.transports import Device, Driver, Interface, Receiver, Transport

__all__ = ["OfiShm", "OfiSockets", "OfiTcp", "OfiTransport", "OfiUdp"]


class OfiTransport(Transport):
    """The transport over the provider that the variable `OFI_PROVIDER` names. Each subclass fixes one."""

    name = "ofi"
    on_request = True

    @property
    def provider(self) -> str:
        return os.environ.get("OFI_PROVIDER", "")

    def devices(self) -> Sequence[Device]:
        from pyucp_ofi.interface import describe
        from pyucp_ofi.libfabric import find_offers

        return [describe(self.name, offer) for offer in find_offers(self.provider).values()]

    def open(self, device: Device, driver: Driver, receiver: Receiver) -> Interface:
        from pyucp_ofi.interface import OfiInterface
        from pyucp_ofi.libfabric import find_offers

        return OfiInterface(device, find_offers(self.provider)[device.name], driver, receiver, self.settings.key)

    def remark(self) -> str:
        return f"libfabric's provider {self.provider}; used only if UCX_TLS names {self.name}"


class OfiShm(OfiTransport):
    """The transport over libfabric's shared-memory provider."""

    name = "ofi_shm"
    provider = "shm"


class OfiSockets(OfiTransport):
    """The transport over libfabric's sockets provider."""

    name = "ofi_sockets"
    provider = "sockets"


class OfiTcp(OfiTransport):
    """The transport over libfabric's tcp provider."""

    name = "ofi_tcp"
    provider = "tcp"


class OfiUdp(OfiTransport):
    """The transport over libfabric's udp provider."""

    name = "ofi_udp"
    provider = "udp"
