"""`rc_verbs`: reliable connections on an InfiniBand or RoCE device, as libucp makes them (`uct/ib/rc/verbs`)."""

from pyucp.transports.verbs.transport import VerbsTransport

__all__ = ["VerbsTransport"]
