"""Seeing the protocol: traces as diagrams, exports and profiles, and the reasons for a protocol or a lane."""

from pyucp.study.lane_choice import LaneChoice, why_lanes
from pyucp.study.selection import ProtocolChoice, why_protocol
from pyucp.study.trace import Trace

__all__ = ["LaneChoice", "ProtocolChoice", "Trace", "why_lanes", "why_protocol"]
