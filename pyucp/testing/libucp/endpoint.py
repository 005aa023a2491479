"""This module has the parent's handles on libucp's endpoints and remote keys."""

from typing import Any

import attrs

from pyucp.testing.libucp.child.channel import Fields, Payload
from pyucp.testing.libucp.operation import Capacity, Data, Operation, flatten, named_status, unsigned
from pyucp.testing.libucp.process import ChildProcess


@attrs.frozen
class RemoteKey:
    """This names a remote key that the child has unpacked. The key lives as long as the child does."""

    key: int


class Endpoint:
    """This is a handle on one of libucp's endpoints.

    Its methods are named as those of pyucp's `Endpoint` are. A receive takes a size in place of a buffer, since the
    buffer is in the child.
    """

    def __init__(self, child: ChildProcess, key: int | None = None) -> None:
        self.key = key or child.new_key()
        self._child = child
        self._errors: list[int] = []
        child.sinks[self.key] = self._record_error

    @property
    def errors(self) -> list[int]:
        """These are the statuses with which libucp has called the error handler so far."""
        self._child.poll()
        return self._errors

    def tag_send(self, data: Data, tag: int, *, sync: bool = False) -> Operation:
        return self._send("tag_send", data, tag=unsigned("tag", tag), sync=sync)

    def stream_send(self, data: Data) -> Operation:
        return self._send("stream_send", data)

    def stream_recv(self, capacity: Capacity, *, waitall: bool = False) -> Operation:
        return self._start("stream_recv", layout=capacity, waitall=waitall)

    def am_send(
        self, am_id: int, header: bytes = b"", data: Data = b"", *, reply: bool = False, protocol: str | None = None
    ) -> Operation:
        """Send an active message. `protocol` forces "eager" or "rndv"."""
        am_id = unsigned("am_id", am_id, bits=32)
        return self._send("am_send", data, am_id=am_id, header=header.hex(), reply=reply, protocol=protocol)

    def unpack_rkey(self, packed: bytes) -> RemoteKey:
        rkey = RemoteKey(self._child.new_key())
        self._child.call("rkey_unpack", packed, rkey.key, endpoint=self.key)
        return rkey

    def put(self, data: Payload, remote_address: int, rkey: RemoteKey) -> Operation:
        return self._start("put", flatten(data)[0], address=unsigned("address", remote_address), rkey=rkey.key)

    def get(self, length: int, remote_address: int, rkey: RemoteKey) -> Operation:
        return self._start("get", length=length, address=unsigned("address", remote_address), rkey=rkey.key)

    def atomic(
        self,
        op: str,
        value: int,
        remote_address: int,
        rkey: RemoteKey,
        *,
        size: int = 8,
        compare: int | None = None,
        fetch: bool = True,
    ) -> Operation:
        """Start an atomic operation, whose old value becomes the operation's `value`.

        `op` is "add", "and", "or", "xor", "swap" or "cswap".
        """
        address = unsigned("address", remote_address)
        return self._start(
            "atomic", op=op, value=value, address=address, rkey=rkey.key, size=size, compare=compare, fetch=fetch
        )

    def flush(self) -> Operation:
        return self._start("ep_flush")

    def close(self, *, force: bool = False) -> Operation:
        """Close the endpoint. libucp allows `force` only in the error mode "peer"."""
        return self._start("ep_close", force=force)

    def explain(self) -> str:
        """Give the text of `ucp_ep_print_info`, which lists the lanes and their transports."""
        return self._child.call("ep_info", endpoint=self.key)[1].decode(errors="replace")

    def _send(self, command: str, data: Data, **arguments: Any) -> Operation:
        payload, layout = flatten(data)
        return self._start(command, payload, layout=layout, **arguments)

    def _start(self, command: str, payload: Payload = b"", **arguments: Any) -> Operation:
        return Operation(self._child, command, payload, endpoint=self.key, **arguments)

    def _record_error(self, fields: Fields, _: bytearray) -> None:
        self._errors.append(named_status(fields["status"]))


class Endpoints:
    """This holds a worker's endpoints by key, so that a reply endpoint is the very object that `connect` gave."""

    def __init__(self, child: ChildProcess) -> None:
        self._child = child
        self._by_key: dict[int, Endpoint] = {}

    def create(self, command: str, payload: Payload = b"", **arguments: Any) -> Endpoint:
        """Run a command that makes an endpoint in the child, and give the handle on it."""
        endpoint = self.get(self._child.new_key())
        self._child.call(command, payload, endpoint.key, **arguments)
        return endpoint

    def get(self, key: int) -> Endpoint:
        """Give the handle for a key, and make one if the key is new."""
        if key not in self._by_key:
            self._by_key[key] = Endpoint(self._child, key)
        return self._by_key[key]
