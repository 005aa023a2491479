"""Interfaces that check which worker a connection leads to.

An interface's address can outlive its worker and pass to another, as a tcp port does. A worker's uuid cannot. So a
transport whose addresses are reused is told the uuids, and refuses a connection that has reached the wrong worker.
"""

import abc

from pyucp.transports.base import Channel, ChannelOwner, Interface


class UuidChecking(Interface):
    """It takes its own worker's uuid from the `uuid` attribute of its receiver, if that has one."""

    @abc.abstractmethod
    def connect_to_worker(
        self, uuid: int, device_address: bytes, interface_address: bytes, owner: ChannelOwner, *, pyucp: bool
    ) -> Channel:
        """Like `connect`, but the channel fails with `Unreachable` if a pyucp worker with another uuid answers.

        `pyucp` says that the address is marked as a pyucp worker's.
        """
