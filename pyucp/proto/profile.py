"""The figures that selection goes by: pyucp's own, or those that libucp 1.22 assumes (`PYUCP_COST_PROFILE`).

A peer must take any protocol at any size, so the profile changes speed and never meaning.
"""

from collections.abc import Callable
from typing import Final

import attrs

from pyucp.config.settings import Settings
from pyucp.transports.base import Device


@attrs.frozen(kw_only=True)
class CostProfile:
    """The seconds of CPU that a protocol adds to those of its lane, and the other assumptions of selection."""

    single: float  # for a message that is packed into one frame, at each end
    multi: float  # for each of several fragments, at each end
    rts: float  # at each end
    rtr: float  # at each end
    ack: float  # to send the frame that ends a rendezvous get or put
    mapping: float  # to map a sender's buffer
    registration: float  # to open a buffer to the peer, with a key
    data_frames: float  # a factor on a rendezvous by frames, which keeps both CPUs busy even where the wire is slower
    unexpected: float  # the share of eager messages that are taken to arrive before their receive
    long_frames: float  # the share of a copy that their receiver is charged: little, since they mostly land in place
    always_rendezvous: int | None  # the size from which a receiver is spared holding a message, whatever that costs
    figures: Callable[[Device], Device]
    schemes_that_map: tuple[str, ...]  # the values of `UCX_RNDV_SCHEME` under which an rkey_ptr lane is chosen


_LIBUCP: Final = CostProfile(
    single=5e-9,
    multi=10e-9,
    rts=275e-9,
    rtr=40e-9,
    ack=50e-9,
    mapping=0.0,
    registration=50e-9,
    data_frames=1.0,
    unexpected=0.0,
    long_frames=1.0,
    always_rendezvous=None,
    figures=Device.as_libucp_sees,
    schemes_that_map=("auto",),
)

# Fitted to `python -m benchmarks.protocols`. Each step of a rendezvous costs more interpreter time than its frame does.
_PYUCP: Final = CostProfile(
    single=5e-9,
    multi=2e-6,
    rts=9e-6,
    rtr=9e-6,
    ack=43e-6,
    mapping=15e-6,
    registration=3e-6,
    data_frames=1.35,
    unexpected=0.5,
    long_frames=0.2,
    always_rendezvous=512 * 1024,
    figures=lambda device: device,
    schemes_that_map=("auto", "rkey_ptr"),
)

# Virtual time has no interpreter in it.
_SIMULATED: Final = attrs.evolve(
    _LIBUCP, unexpected=1.0, figures=_PYUCP.figures, schemes_that_map=_PYUCP.schemes_that_map
)


def cost_profile(settings: Settings, am: Device | None = None) -> CostProfile:
    """The profile for a link whose `am` lane is on that device."""
    if settings.cost_profile == "libucp":
        return _LIBUCP
    return _SIMULATED if am is not None and am.virtual_time else _PYUCP
