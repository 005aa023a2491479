"""Likely causes, for the error that says a peer has dropped a link. The peer itself gives none."""

from pyucp.proto.link import Link


def memory_hint(link: Link) -> str:
    if not (link.in_order.open or link.out_of_order.open):
        return ""
    return "; a peer does that when a put, get or atomic falls outside its mapped memory or the access that it allows"
