"""These are the commands for listeners, and for connections by socket address."""

import socket
import struct
from ctypes import byref, c_void_p

from . import abi
from .channel import Fields
from .endpoint import create_endpoint
from .worker import Call, Refused, Reply, Worker, command

CLIENT_SERVER, SEND_CLIENT_ID = 1, 4


@command
def listen(worker: Worker, call: Call, host: str, port: int) -> Reply:
    """Make a listener that reports each connection request as an event, and reply with the address it has bound."""
    handle = c_void_p()

    def arrive(request: int, _: int) -> None:
        attr = abi.ConnRequestAttr(client_address=abi.SocketStorage(), client_id=0)
        worker.check("ucp_conn_request_query", request, byref(attr))
        key = next(worker.own_keys)
        worker.conn_requests[key] = call.key, request
        worker.emit(call.key, {"request": key, "client_id": attr.client_id, **_unpack(bytes(attr.client_address))})

    worker.kept.append(callback := abi.ConnCallback(arrive))
    address = _pack(host, port)
    params = abi.ListenerParams(
        sockaddr=abi.SockAddr(abi.address_of(address), len(address)),
        conn_handler=abi.Handler(abi.function_pointer(callback)),
    )
    worker.check("ucp_listener_create", worker.handle, byref(params), byref(handle))
    worker.listeners[call.key] = handle
    bound = abi.ListenerAttr(sockaddr=abi.SocketStorage())
    worker.check("ucp_listener_query", handle, byref(bound))
    return _unpack(bytes(bound.sockaddr)), b""


@command
def listener_close(worker: Worker, _: Call, listener: int) -> None:
    worker.ucp.ucp_listener_destroy(worker.listeners.take(listener))


@command
def connect_to_listener(worker: Worker, call: Call, host: str, port: int, error_mode: str, send_id: bool) -> None:
    address = _pack(host, port)
    sockaddr = abi.SockAddr(abi.address_of(address), len(address))
    create_endpoint(worker, call.key, error_mode, sockaddr=sockaddr, flags=CLIENT_SERVER | SEND_CLIENT_ID * send_id)


@command
def accept(worker: Worker, call: Call, request: int, error_mode: str) -> None:
    create_endpoint(worker, call.key, error_mode, conn_request=_take_request(worker, request)[1])


@command
def reject(worker: Worker, _: Call, request: int) -> None:
    worker.check("ucp_listener_reject", *_take_request(worker, request))


def _take_request(worker: Worker, key: int) -> tuple[c_void_p, int]:
    """Give the handles of a connection request's listener and of the request, which can be answered only once."""
    listener, request = worker.conn_requests.take(key)
    return worker.listeners[listener], request


def _pack(host: str, port: int) -> bytearray:
    """Make a `sockaddr_in` or a `sockaddr_in6`."""
    family, layout = (socket.AF_INET6, "=HH4x16s4x") if ":" in host else (socket.AF_INET, "=HH4s8x")
    try:
        return bytearray(struct.pack(layout, family, socket.htons(port), socket.inet_pton(family, host)))
    except (OSError, OverflowError):
        raise Refused(f"({host!r}, {port}) is not an IP address and a port") from None


def _unpack(address: bytes) -> Fields:
    """Read the host and the port from a `sockaddr_in` or a `sockaddr_in6`."""
    family, port = struct.unpack_from("=HH", address)
    host = address[8:24] if family == socket.AF_INET6 else address[4:8]
    return {"host": socket.inet_ntop(family, host), "port": socket.ntohs(port)}
