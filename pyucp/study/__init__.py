"""Seeing the protocol: traces as diagrams, exports and profiles."""

from pyucp.study.trace import Trace

__all__ = ["Trace"]
