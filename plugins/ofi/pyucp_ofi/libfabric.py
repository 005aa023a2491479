"""Binds the part of libfabric's C interface that the transport needs.

The library exports few functions. The rest are inline in its headers, and go through tables that each object points
to. A structure that only libfabric allocates is declared just as far as it is read.
"""

import contextlib
import ctypes
import functools
import ipaddress
import signal
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from ctypes import POINTER, Structure, byref, c_char_p, c_int, c_size_t, c_ssize_t, c_uint32, c_uint64, c_void_p
from typing import Any, Final, NamedTuple

from pyucp import ConfigError, UcpError, Unsupported

LIBRARY: Final = "libfabric.so.1"
API_VERSION: Final = 1 << 16 | 9

FI_MSG: Final = 1 << 1
FI_RECV: Final = 1 << 10
FI_SEND: Final = 1 << 11
FI_ORDER_SAS: Final = 1 << 8
FI_CONTEXT: Final = 1 << 59
FI_CONTEXT2: Final = 1 << 52
FI_MR_VIRT_ADDR: Final = 1 << 4
FI_MR_ALLOCATED: Final = 1 << 5
FI_MR_PROV_KEY: Final = 1 << 6
FI_ADDR_UNSPEC: Final = 2**64 - 1
FI_EP_RDM: Final = 3
FI_THREAD_DOMAIN: Final = 3
FI_PROGRESS_MANUAL: Final = 2
FI_RM_ENABLED: Final = 2
FI_CQ_FORMAT_MSG: Final = 2
FI_WAIT_NONE: Final = 0
FI_WAIT_FD: Final = 3
FI_GETWAIT: Final = 5
FI_ENABLE: Final = 6
FI_SOCKADDR_IN: Final = 2
FI_SOCKADDR_IN6: Final = 3
FI_EAGAIN: Final = 11
FI_EAVAIL: Final = 259


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class TransferAttr(Structure):
    """The fields with which both `fi_tx_attr` and `fi_rx_attr` begin."""

    _fields_ = _fields(c_uint64, "caps mode op_flags msg_order")


class EndpointAttr(Structure):
    """The start of `fi_ep_attr`."""

    _fields_ = (("type", c_int), ("protocol", c_uint32))


class DomainAttr(Structure):
    """The start of `fi_domain_attr`."""

    _fields_ = (
        ("domain", c_void_p),
        ("name", c_char_p),
        *_fields(c_int, "threading control_progress data_progress resource_mgmt av_type mr_mode"),
    )


class FabricAttr(Structure):
    """The start of `fi_fabric_attr`."""

    _fields_ = (("fabric", c_void_p), ("name", c_char_p), ("prov_name", c_char_p))


class Info(Structure):
    """The start of `fi_info`, which describes one way to use one device."""

    _fields_ = (
        ("next", c_void_p),
        *_fields(c_uint64, "caps mode"),
        ("addr_format", c_uint32),
        *_fields(c_size_t, "src_addrlen dest_addrlen"),
        *_fields(c_void_p, "src_addr dest_addr handle"),
        *_fields(POINTER(TransferAttr), "tx_attr rx_attr"),
        ("ep_attr", POINTER(EndpointAttr)),
        ("domain_attr", POINTER(DomainAttr)),
        ("fabric_attr", POINTER(FabricAttr)),
    )


class AvAttr(Structure):
    """The attributes of an address vector, `fi_av_attr`."""

    _fields_ = (
        *_fields(c_int, "type rx_ctx_bits"),
        *_fields(c_size_t, "count ep_per_node"),
        *_fields(c_void_p, "name map_addr"),
        ("flags", c_uint64),
    )


class CqAttr(Structure):
    """The attributes of a completion queue, `fi_cq_attr`."""

    _fields_ = (
        ("size", c_size_t),
        ("flags", c_uint64),
        *_fields(c_int, "format wait_obj signaling_vector wait_cond"),
        ("wait_set", c_void_p),
    )


class CqEntry(Structure):
    """`fi_cq_err_entry`, which begins as `fi_cq_msg_entry` does."""

    _fields_ = (
        *_fields(c_uint64, "op_context flags len buf data tag olen"),
        *_fields(c_int, "err prov_errno"),
        *_fields(c_uint64, "err_data err_data_size"),
    )


class Method(NamedTuple):
    """Locates an inline function: it is word `slot` of the table to which word `table` of its object points."""

    table: int
    slot: int
    arguments: int  # So many arguments follow the object, and each fits a word.
    result: Any = c_int


METHODS: Final = {
    "close": Method(2, 1, 0),
    "bind": Method(2, 2, 2),
    "control": Method(2, 3, 2),
    "domain": Method(3, 1, 3),
    "trywait": Method(3, 5, 2),
    "av_open": Method(3, 1, 3),
    "cq_open": Method(3, 2, 3),
    "endpoint": Method(3, 3, 3),
    "av_insert": Method(3, 1, 5),
    "cq_read": Method(3, 1, 2, c_ssize_t),
    "cq_readerr": Method(3, 3, 2, c_ssize_t),
    "getname": Method(4, 2, 2),
    "recv": Method(5, 1, 5, c_ssize_t),
    "send": Method(5, 4, 5, c_ssize_t),
}


def method(fid: int, name: str) -> Callable[..., int]:
    """Give `fi_<name>`, bound to an object. The call keeps the GIL, since none of these functions blocks."""
    table, slot, arguments, result = METHODS[name]
    function = ctypes.cast(fid, POINTER(POINTER(c_void_p)))[table][slot]
    return functools.partial(ctypes.PYFUNCTYPE(result, *[c_void_p] * (1 + arguments))(function), fid)


@contextlib.contextmanager
def keeping_handlers(signals: Iterable[int]) -> Iterator[None]:
    """Restore these signals' handlers afterwards. Some providers install their own, in place of Python's."""
    sigaction = ctypes.CDLL(None).sigaction
    saved = {number: ctypes.create_string_buffer(256) for number in signals}  # This is room for any `struct sigaction`.
    for number, action in saved.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, action in saved.items():
            sigaction(number, action, None)


@functools.cache
def library() -> ctypes.CDLL:
    """Load libfabric, or raise `Unsupported`."""
    if sys.platform != "linux" or sys.maxsize < 2**32:
        raise Unsupported("it needs 64-bit Linux")
    try:
        with keeping_handlers(signal.valid_signals()):
            loaded = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise Unsupported(f"libfabric cannot be loaded (Debian's package is libfabric1): {error}") from None
    loaded.fi_dupinfo.restype = POINTER(Info)
    loaded.fi_strerror.restype = c_char_p
    return loaded


def error_text(code: int) -> str:
    return str(library().fi_strerror(abs(code)).decode(errors="replace"))


def check(code: int, call: str) -> None:
    if code < 0:
        raise UcpError(f"libfabric's {call} failed: {error_text(code)}")


def ip_of(name: bytes) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Give the IP address in an endpoint's name, if the name is a `sockaddr`."""
    family = int.from_bytes(name[:2], sys.byteorder)
    if family == socket.AF_INET and len(name) == 16:
        return ipaddress.IPv4Address(name[4:8])
    if family == socket.AF_INET6 and len(name) == 28:
        return ipaddress.IPv6Address(name[8:24])
    return None


class Offer:
    """A provider's reliable datagram endpoint on one device."""

    def __init__(self, info: Info) -> None:
        self.info = info
        self.layers: str = info.fabric_attr[0].prov_name.decode()  # An example is "tcp;ofi_rxm".
        self.provider = self.layers.partition(";")[0]
        self.is_shared_memory = self.provider == "shm"
        self.device: str = "memory" if self.is_shared_memory else info.domain_attr[0].name.decode()
        has_ip = info.addr_format in (FI_SOCKADDR_IN, FI_SOCKADDR_IN6) and info.src_addr
        self.ip = ip_of(ctypes.string_at(info.src_addr, info.src_addrlen)) if has_ip else None
        self.exposed = not (self.is_shared_memory or (self.ip is not None and self.ip.is_loopback))
        # Other providers may give a descriptor too, but an unreliable one: net's is ready though nothing has come.
        self.has_descriptor = self.layers.endswith(";ofi_rxm")
        self.retries_for_ever = self.layers.endswith(";ofi_rxd")  # A send to a dead peer neither ends nor fails.
        # shm sends up to 4 KiB in one step. More would need the sender's help, or the right to read its memory.
        self.message_size = 4096 if self.is_shared_memory else 16384


@functools.cache
def _all_offers() -> tuple[Offer, ...]:
    """Ask libfabric for every usable endpoint. The offers point into its list, which is therefore never freed."""
    hints = library().fi_dupinfo(None)
    wanted, domain = hints[0], hints[0].domain_attr[0]
    wanted.caps, wanted.mode = FI_MSG, FI_CONTEXT | FI_CONTEXT2
    wanted.ep_attr[0].type = FI_EP_RDM
    wanted.tx_attr[0].msg_order = wanted.rx_attr[0].msg_order = FI_ORDER_SAS
    domain.threading, domain.data_progress, domain.resource_mgmt = FI_THREAD_DOMAIN, FI_PROGRESS_MANUAL, FI_RM_ENABLED
    domain.mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY  # These bind only RMA, which is not used.
    first = c_void_p()
    with keeping_handlers(signal.valid_signals()):  # The first call loads the providers.
        library().fi_getinfo(API_VERSION, None, None, c_uint64(0), hints, byref(first))
    library().fi_freeinfo(hints)
    offers, address = [], first.value
    while address:
        offers.append(Offer(Info.from_address(address)))
        address = offers[-1].info.next
    return tuple(offers)


def _rank(offer: Offer) -> tuple[bool, bool]:
    """Sort IPv4 first, and then tcp under ofi_rxm, on which a worker can sleep, ahead of bare tcp."""
    return offer.info.addr_format == FI_SOCKADDR_IN6, offer.layers == "tcp"


def find_offers(provider: str) -> dict[str, Offer]:
    """Give the provider's best offer for each device, or raise `ConfigError` and list the providers there are."""
    usable = [offer for offer in _all_offers() if not (offer.ip and offer.ip.version == 6 and offer.ip.is_link_local)]
    found: dict[str, Offer] = {}
    for offer in sorted(usable, key=_rank):
        if provider in (offer.provider, offer.layers):
            found.setdefault(offer.device, offer)
    if not found:
        problem = f"libfabric has no usable provider {provider!r}" if provider else "OFI_PROVIDER names no provider"
        valid = ", ".join(sorted({offer.provider for offer in usable})) or "none"
        raise ConfigError(f"{problem}. Providers here: {valid}")
    return found
