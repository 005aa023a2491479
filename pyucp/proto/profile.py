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

    single: float  # Each end spends this on a message that is packed into one frame.
    multi: float  # Each end spends this on each of several fragments.
    rts: float  # Each end spends this on an RTS.
    rtr: float  # Each end spends this on an RTR.
    ack: float  # It takes this long to send the ATS or ATP that ends a rendezvous get or put.
    mapping: float  # It takes this long to map a sender's buffer.
    registration: float  # It takes this long to register a buffer and pack its key.
    data_frames: float  # This scales the cost of a rendezvous by frames, which keeps both CPUs busy throughout.
    unexpected: float  # This share of eager messages is assumed to arrive before the receive, and be copied again.
    long_frames: float  # The receiver of a long frame pays this share of a copy, since most land in place.
    always_rendezvous: int | None  # From this size a rendezvous is used even if slower, to spare the peer's memory.
    figures: Callable[[Device], Device]  # This gives a device the latency and bandwidth that the profile assumes.
    schemes_that_map: tuple[str, ...]  # Under these values of `UCX_RNDV_SCHEME`, wireup chooses an rkey_ptr lane.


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

# These figures are fitted to `python -m benchmarks.protocols`. Most of each is the interpreter's time.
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

# The interpreter takes no virtual time, so a simulation goes by libucp's overheads.
_SIMULATED: Final = attrs.evolve(
    _LIBUCP, unexpected=1.0, figures=_PYUCP.figures, schemes_that_map=_PYUCP.schemes_that_map
)


def cost_profile(settings: Settings, am: Device | None = None) -> CostProfile:
    """Give the profile for a link whose `am` lane is on that device."""
    if settings.cost_profile == "libucp":
        return _LIBUCP
    return _SIMULATED if am is not None and am.virtual_time else _PYUCP
