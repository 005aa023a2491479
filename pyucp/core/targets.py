"""Checks and parses the socket addresses that a program gives to `connect` and `listen`. No name is resolved here."""

import operator

from pyucp.base.errors import InvalidParam
from pyucp.transports.cm import HostPort

Target = str | tuple[str, int]
"""A listener's address, in the forms that `Worker.connect` takes."""

_FORMS = "(host, port), 'host:port' or '[::1]:port'"


def checked_address(host: str, port: int) -> HostPort:
    """Check the types and ranges of a host and a port. Port 0 passes, since a listener may ask for any free port."""
    if not isinstance(host, str):
        raise TypeError(f"a host is a str, not {type(host).__name__}")
    if isinstance(port, bool) or not hasattr(port, "__index__"):
        raise TypeError(f"a port is an int, not {type(port).__name__}")
    if not 0 <= port <= 0xFFFF:
        raise InvalidParam(f"a port is from 0 to 65535, not {port}")
    if not host or not host.isprintable():
        raise InvalidParam(f"{host!r} is not a host; give a name or an address, or '0.0.0.0' to listen on every device")
    return HostPort(host, operator.index(port))


def parse_target(target: Target) -> HostPort:
    """Turn the address of a listener, as a pair or as text, into a host and a port that can be connected to."""
    if isinstance(target, str):
        address = _parse_text(target)
    elif isinstance(target, tuple | list) and len(target) == 2:
        address = checked_address(*target)
    else:
        raise TypeError(f"a socket address is {_FORMS}, not {target!r}")
    if not address.port:
        raise InvalidParam(f"cannot connect to {address}: give the port that the listener took, `listener.port`")
    return address


def _parse_text(text: str) -> HostPort:
    """Parse "host:port". An IPv6 host must be in brackets, since its own colons would hide the port's."""
    host, _, port = text.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    if not host or not (port.isascii() and port.isdigit() and len(port) < 10) or (":" in host and not bracketed):
        raise InvalidParam(f"a socket address is {_FORMS}, not {text!r}")
    return checked_address(host[1:-1] if bracketed else host, int(port))
