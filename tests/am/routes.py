"""What the tests of active messages, streams and RMA share: two connected ends, by each route."""

import contextlib
import json
import sys
from pathlib import Path

import attrs
import pytest

import pyucp
from tests.support import CONFIG, TIMEOUT, progress_until, run_idle

SOCKET_ROUTES = ["address", "listener"]
needs_posix = pytest.mark.skipif(sys.platform != "linux", reason="the posix transport needs Linux")
every_route = pytest.mark.parametrize("route", [*SOCKET_ROUTES, "self", pytest.param("posix", marks=needs_posix)])
socket_routes = pytest.mark.parametrize("route", SOCKET_ROUTES)


@attrs.define
class Ends:
    """`near` is worker `a`'s endpoint to `b`, and `far` is its counterpart. Over self each two are one."""

    context: pyucp.Context
    a: pyucp.Worker
    b: pyucp.Worker
    near: pyucp.Endpoint
    far: pyucp.Endpoint
    near_errors: list
    far_errors: list
    mapped: list = attrs.field(factory=list, kw_only=True)

    def until(self, condition):
        return progress_until(condition, self.a, self.b)

    def idle(self):
        run_idle(self.a, self.b)

    def inbox(self, am_id=1):
        """The list in which `b` keeps its messages for that id."""
        messages = []
        self.b.set_am_handler(am_id, messages.append)
        return messages

    def region(self, buffer_or_length, access="rw"):
        """Memory for `b` to serve, and `near`'s key to it."""
        memory = self.context.mem_map(buffer_or_length, access=access)
        self.mapped.append(memory)
        return memory, self.near.unpack_rkey(memory.pack_rkey())


def connect(make_context, route, **config):
    context = make_context(**{**CONFIG, "TLS": "tcp" if route in SOCKET_ROUTES else route, **config})
    a = context.create_worker(name="a")
    return join(context, a, a if route == "self" else context.create_worker(name="b"), route)


def join(context, a, b, route):
    near_errors, far_errors = [], []
    near_options = {"on_error": lambda _, error: near_errors.append(error)}
    far_options = {"on_error": lambda _, error: far_errors.append(error)}
    if route == "listener":
        with b.listen() as listener:
            near = a.connect(("127.0.0.1", listener.port), **near_options)
            far = listener.accept(**far_options).wait(TIMEOUT)
        pyucp.wait_all([near.ready(), far.ready()], TIMEOUT)
    else:
        near = a.connect(b.address, **near_options)
        far = near if a is b else b.connect(a.address, **far_options)
    return Ends(context, a, b, near, far, near_errors, near_errors if a is b else far_errors)


def failure(request):
    """The error with which a request ends."""
    with contextlib.suppress(pyucp.UcpError):
        request.wait(TIMEOUT)
    with pytest.raises(pyucp.UcpError) as caught:
        request.result()
    return caught.value


def captured(*messages):
    """A parameter for each such message that a libucp was seen to send: its bytes, and the fields that they hold."""
    return [
        pytest.param(bytes.fromhex(record["hex"]), record["fields"], id=f"{path.stem}-{record['message']}")
        for path in sorted((Path(__file__).parent.parent / "vectors").glob("cm-data-*.json"))
        for record in json.loads(path.read_text(encoding="utf-8"))["vectors"]
        if record["message"] in messages
    ]
