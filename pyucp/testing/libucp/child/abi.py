"""This module declares, for ctypes, the part of `ucp/api/ucp.h` that the child calls.

libucp only ever appends to a structure, and reads a field only if its bit is in the mask. So each structure here
ends at the last field that we use, and one definition serves 1.12 to 1.22.
"""

import ctypes
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_int, c_int8, c_size_t, c_ssize_t, c_uint, c_uint64
from ctypes import c_void_p as pointer
from typing import Any, ClassVar

status = c_int8  # `ucs_status_t` is a packed enum.
# A `ucs_status_ptr_t` is 0 if the operation ended at once, an error from -1 down to LAST_ERROR, or else a request.
status_or_request = c_ssize_t

OK, INPROGRESS, BUSY, CANCELED, LAST_ERROR = 0, 1, -15, -16, -100
FEATURES = {"tag": 1, "rma": 2, "amo32": 4, "amo64": 8, "wakeup": 16, "stream": 32, "am": 64}
ERROR_MODES = {"none": 0, "peer": 1}
DATATYPE_IOV = 2
SocketStorage = c_uint64 * 16


def contiguous(element_size: int) -> int:
    """Give the datatype of contiguous elements of this size, as `ucp_dt_make_contig` does."""
    return element_size << 3


class Params(Structure):
    """This is a structure that opens with a field mask, and sets the bit of each field that it is given.

    `BITS` has the number of each field's bit.
    """

    BITS: ClassVar[dict[str, int]] = {}

    def __init__(self, **fields: Any) -> None:
        super().__init__(mask=sum(1 << self.BITS[name] for name in fields), **fields)


class Iov(Structure):
    _fields_ = (("buffer", pointer), ("length", c_size_t))


class SockAddr(Structure):
    _fields_ = (("addr", pointer), ("addrlen", c_uint))


class Handler(Structure):
    _fields_ = (("cb", pointer), ("arg", pointer))


class TagInfo(Structure):
    _fields_ = (("sender_tag", c_uint64), ("length", c_size_t))


class AmRecvParam(Structure):
    _fields_ = (("recv_attr", c_uint64), ("reply_ep", pointer))


class ContextParams(Params):
    BITS: ClassVar = {"features": 0}
    _fields_ = (("mask", c_uint64), ("features", c_uint64))


class WorkerParams(Params):
    BITS: ClassVar = {"flags": 5, "client_id": 8}
    _fields_ = (
        ("mask", c_uint64),
        ("thread_mode", c_int),
        ("cpu_mask", c_uint64 * 16),
        ("events", c_uint),
        ("user_data", pointer),
        ("event_fd", c_int),
        ("flags", c_uint64),
        ("name", c_char_p),
        ("am_alignment", c_size_t),
        ("client_id", c_uint64),
    )


class WorkerAttr(Params):
    BITS: ClassVar = {"address": 1, "max_am_header": 3}
    _fields_ = (
        ("mask", c_uint64),
        ("thread_mode", c_int),
        ("address_flags", c_uint),
        ("address", pointer),
        ("address_length", c_size_t),
        ("max_am_header", c_size_t),
    )


class EpParams(Params):
    BITS: ClassVar = {"address": 0, "err_mode": 1, "err_handler": 2, "sockaddr": 4, "flags": 5, "conn_request": 6}
    _fields_ = (
        ("mask", c_uint64),
        ("address", pointer),
        ("err_mode", c_int),
        ("err_handler", Handler),
        ("user_data", pointer),
        ("flags", c_uint),
        ("sockaddr", SockAddr),
        ("conn_request", pointer),
    )


class RequestParam(Params):
    BITS: ClassVar = {"cb": 1, "user_data": 2, "datatype": 3, "flags": 4, "reply_buffer": 5}
    NO_IMMEDIATE_COMPLETION: ClassVar = 1 << 16
    _fields_ = (
        ("mask", c_uint),
        ("flags", c_uint),
        ("request", pointer),
        ("cb", pointer),
        ("datatype", c_uint64),
        ("user_data", pointer),
        ("reply_buffer", pointer),
    )


class ListenerParams(Params):
    BITS: ClassVar = {"sockaddr": 0, "conn_handler": 2}
    _fields_ = (("mask", c_uint64), ("sockaddr", SockAddr), ("accept_handler", Handler), ("conn_handler", Handler))


class ListenerAttr(Params):
    BITS: ClassVar = {"sockaddr": 0}
    _fields_ = (("mask", c_uint64), ("sockaddr", SocketStorage))


class ConnRequestAttr(Params):
    BITS: ClassVar = {"client_address": 0, "client_id": 1}
    _fields_ = (("mask", c_uint64), ("client_address", SocketStorage), ("client_id", c_uint64))


class AmHandlerParam(Params):
    BITS: ClassVar = {"id": 0, "flags": 1, "cb": 2, "arg": 3}
    _fields_ = (("mask", c_uint64), ("id", c_uint), ("flags", c_uint), ("cb", pointer), ("arg", pointer))


class MemMapParams(Params):
    BITS: ClassVar = {"address": 0, "length": 1, "flags": 2}
    _fields_ = (("mask", c_uint64), ("address", pointer), ("length", c_size_t), ("flags", c_uint))


class MemAttr(Params):
    BITS: ClassVar = {"address": 0}
    _fields_ = (("mask", c_uint64), ("address", pointer))


SendCallback = CFUNCTYPE(None, pointer, status, pointer)
TagCallback = CFUNCTYPE(None, pointer, status, POINTER(TagInfo), pointer)
LengthCallback = CFUNCTYPE(None, pointer, status, c_size_t, pointer)
ErrorCallback = CFUNCTYPE(None, pointer, pointer, status)
ConnCallback = CFUNCTYPE(None, pointer, pointer)
AmCallback = CFUNCTYPE(status, pointer, pointer, c_size_t, pointer, c_size_t, POINTER(AmRecvParam))

# Each entry has the type of the function's result, and then that of each argument.
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "ucp_get_version_string": (c_char_p,),
    "ucp_init_version": (status, c_uint, c_uint, pointer, pointer, pointer),
    "ucp_worker_create": (status, pointer, pointer, pointer),
    "ucp_worker_destroy": (None, pointer),
    "ucp_worker_query": (status, pointer, pointer),
    "ucp_worker_release_address": (None, pointer, pointer),
    "ucp_worker_progress": (c_uint, pointer),
    "ucp_worker_get_efd": (status, pointer, pointer),
    "ucp_worker_arm": (status, pointer),
    "ucp_worker_fence": (status, pointer),
    "ucp_worker_flush_nbx": (status_or_request, pointer, pointer),
    "ucp_request_cancel": (None, pointer, pointer),
    "ucp_request_free": (None, pointer),
    "ucp_ep_create": (status, pointer, pointer, pointer),
    "ucp_ep_flush_nbx": (status_or_request, pointer, pointer),
    "ucp_ep_close_nbx": (status_or_request, pointer, pointer),
    "ucp_ep_print_info": (None, pointer, pointer),
    "ucp_tag_send_nbx": (status_or_request, pointer, pointer, c_size_t, c_uint64, pointer),
    "ucp_tag_send_sync_nbx": (status_or_request, pointer, pointer, c_size_t, c_uint64, pointer),
    "ucp_tag_recv_nbx": (status_or_request, pointer, pointer, c_size_t, c_uint64, c_uint64, pointer),
    "ucp_tag_probe_nb": (pointer, pointer, c_uint64, c_uint64, c_int, pointer),
    "ucp_tag_msg_recv_nbx": (status_or_request, pointer, pointer, c_size_t, pointer, pointer),
    "ucp_listener_create": (status, pointer, pointer, pointer),
    "ucp_listener_query": (status, pointer, pointer),
    "ucp_listener_reject": (status, pointer, pointer),
    "ucp_listener_destroy": (None, pointer),
    "ucp_conn_request_query": (status, pointer, pointer),
    "ucp_worker_set_am_recv_handler": (status, pointer, pointer),
    "ucp_am_send_nbx": (status_or_request, pointer, c_uint, pointer, c_size_t, pointer, c_size_t, pointer),
    "ucp_am_recv_data_nbx": (status_or_request, pointer, pointer, pointer, c_size_t, pointer),
    "ucp_am_data_release": (None, pointer, pointer),
    "ucp_stream_send_nbx": (status_or_request, pointer, pointer, c_size_t, pointer),
    "ucp_stream_recv_nbx": (status_or_request, pointer, pointer, c_size_t, pointer, pointer),
    "ucp_mem_map": (status, pointer, pointer, pointer),
    "ucp_mem_query": (status, pointer, pointer),
    "ucp_mem_unmap": (status, pointer, pointer),
    "ucp_rkey_pack": (status, pointer, pointer, pointer, pointer),
    "ucp_rkey_buffer_release": (None, pointer),
    "ucp_ep_rkey_unpack": (status, pointer, pointer, pointer),
    "ucp_rkey_destroy": (None, pointer),
    "ucp_put_nbx": (status_or_request, pointer, pointer, c_size_t, c_uint64, pointer, pointer),
    "ucp_get_nbx": (status_or_request, pointer, pointer, c_size_t, c_uint64, pointer, pointer),
    "ucp_atomic_op_nbx": (status_or_request, pointer, c_int, pointer, c_size_t, c_uint64, pointer, pointer),
    "ucp_cleanup": (None, pointer),
    # The rest are the C library's functions, which are reached through libucp's dependencies.
    "open_memstream": (pointer, pointer, pointer),
    "fclose": (c_int, pointer),
    "free": (None, pointer),
    "dladdr": (c_int, pointer, pointer),
}


def load(path: str) -> ctypes.CDLL:
    """Load libucp, and declare the types of its functions."""
    library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    for name, (result, *arguments) in PROTOTYPES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def address_of(buffer: bytearray) -> int:
    """Give the address of a buffer's first byte. It is valid while the buffer lives and is not resized."""
    return ctypes.addressof((ctypes.c_char * len(buffer)).from_buffer(buffer))


def function_pointer(function: Any) -> pointer:
    return ctypes.cast(function, pointer)
