"""libfabric transports for pyucp, built on its public interface alone.

    interface   one device: progress, sleep, and the peers that it knows
    peer        the ordered, windowed session with one other interface
    channel     a channel, and the origin that it is at the other end
    wire        addresses and headers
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
    """The provider that the variable `OFI_PROVIDER` names."""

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
    name = "ofi_shm"
    provider = "shm"


class OfiSockets(OfiTransport):
    name = "ofi_sockets"
    provider = "sockets"


class OfiTcp(OfiTransport):
    name = "ofi_tcp"
    provider = "tcp"


class OfiUdp(OfiTransport):
    name = "ofi_udp"
    provider = "udp"
