"""What test_ofi.py runs in processes that have the plug-in on their path."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

import pyucp
from pyucp.config.reading import read_settings
from pyucp.drivers.selector_driver import SelectorDriver
from pyucp.testing.conformance.rig import Rig
from tests.support import TIMEOUT, Child, assert_reaches, hear, pattern, progress_until, say


def conformance(class_name):
    import pyucp_ofi

    say(pyucp.testing.check_transport(getattr(pyucp_ofi, class_name), timeout=TIMEOUT))


def make_pair(context):
    sender, receiver = context.create_worker(), context.create_worker()
    return sender, receiver, sender.connect(receiver.address)


def echo_then_idle():
    worker = pyucp.Context().create_worker()
    say(worker.address.hex())
    endpoint, buffer = worker.connect(bytes.fromhex(hear())), bytearray(2**20)
    worker.tag_recv(buffer, 1).wait(TIMEOUT)
    endpoint.tag_send(buffer, 2).wait(TIMEOUT)
    endpoint.flush().wait(TIMEOUT)
    say("idle")
    hear()


def spawn_echo(worker, **options):
    """A peer that has echoed a message, and makes no more progress."""
    child = Child(echo_then_idle, env={name: os.environ[name] for name in ("PYTHONPATH", "UCX_TLS")}, **options)
    endpoint, buffer = worker.connect(child.meet(worker)), bytearray(2**20)
    pyucp.wait_all([endpoint.tag_send(pattern(2**20), 1), worker.tag_recv(buffer, 2)], TIMEOUT)
    assert buffer == pattern(2**20)
    assert child.hear(worker) == "idle"
    return child, endpoint


def remove_files_of(process):
    for name in os.listdir("/dev/shm"):
        if name.startswith(f"{process.pid}:{os.getuid()}:"):
            os.unlink(f"/dev/shm/{name}")


def busy_then_killed_peer():
    with pyucp.Context() as context:
        child, endpoint = spawn_echo(context.create_worker())
        with child:
            request = endpoint.tag_send(b"never matched", 3, sync=True)
            with pytest.raises(TimeoutError):
                request.wait(0.8)  # longer than a roll call
            child.kill()
            remove_files_of(child.process)
            with pytest.raises(pyucp.ConnectionReset, match="is lost"):
                request.wait(TIMEOUT)


def another_host():
    """A second network namespace, joined to this one by a veth pair."""
    import pyucp_ofi.interface

    def ip(command, *prefix):
        subprocess.run([*prefix, "ip", *command.split()], check=True)

    holding = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        there = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        ip(f"link add near type veth peer name far netns {holder.pid}")
        for device, number, prefix in ("near", 1, []), ("far", 2, there):
            ip(f"address add 192.0.2.{number}/24 dev {device}", *prefix)
            ip(f"link set {device} up", *prefix)
        for device, prefix in ("near", []), ("far", there):  # each end gets its carrier in the kernel's own time
            show = [*prefix, "ip", "link", "show", device]
            progress_until(lambda show=show: b"state UP" in subprocess.check_output(show))

        del os.environ["UCX_NET_DEVICES"]
        with pyucp.Context() as context:
            _, receiver, endpoint = make_pair(context)
            assert_reaches(endpoint, receiver, 64)
            assert {each.laddr.ip for each in psutil.Process().net_connections()} == {"127.0.0.1"}

        with pyucp.Context({"NET_DEVICES": "near"}) as context:
            child, endpoint = spawn_echo(context.create_worker(), prefix=[*there, "env", "UCX_NET_DEVICES=far"])
            pyucp_ofi.interface.PEER_TIMEOUT = 0.2
            with child:
                child.kill()
                with pytest.raises(pyucp.ConnectionReset, match=r"192\.0\.2\.2.* is lost"):
                    endpoint.tag_send(b"anyone there?", 3, sync=True).wait(TIMEOUT)


def keys():
    with pyucp.Context({"KEY": "one"}) as context, pyucp.Context({"KEY": "another"}) as stranger:
        _, receiver, endpoint = make_pair(context)
        assert_reaches(endpoint, receiver, 64)
        with pytest.raises(pyucp.Unreachable, match="PYUCP_KEY"):
            stranger.create_worker().connect(receiver.address)


def bad_messages():
    """Written straight to the endpoint of an interface that the target knows, or does not."""
    from pyucp_ofi import OfiTcp
    from pyucp_ofi.wire import HEADER, Kind, token

    transport = OfiTcp(read_settings({"KEY": "right"}))
    rig = Rig(transport, transport.devices()[0], lambda: SelectorDriver([], 0.0), TIMEOUT)
    sender, target = rig.pair()
    source, stranger = sender.node.interface, rig.open().interface
    peer = sender.channel._peer

    def write(endpoint, destination, message):
        progress_until(lambda: endpoint.send(destination, message), *rig.drivers)
        progress_until(lambda: not endpoint.sending, *rig.drivers)

    forged = token(b"wrong", stranger.address, target.interface.address)
    destination = stranger.endpoint.insert(target.interface.own.name)
    write(stranger.endpoint, destination, b"short")
    write(stranger.endpoint, destination, HEADER.pack(forged, 0, 0, 0, Kind.HELLO, 0) + stranger.address)
    write(stranger.endpoint, destination, HEADER.pack(forged, 1, 0, 1, Kind.FRAME, 1) + b"forged")

    for number in 1, 0, 0:  # out of order, and twice
        header = HEADER.pack(peer._token, peer.sent + number, peer.handled, 1, Kind.FRAME, 1)
        write(source.endpoint, peer.destination, header + b"%d" % number)
    peer.sent += 2
    sender.send((1, b"2"))
    target.expect([(1, b"0"), (1, b"1"), (1, b"2")])
    assert len(target.interface._peers) == 1

    sender.may_fail = True
    free = target.interface.endpoint._free
    slots, free[:] = free[:], []
    peer.send(Kind.FRAME, 1, 200)  # no such id
    rig.wait(lambda: target.lost, "the target to drop the session, with no room to say so")
    free += slots
    rig.wait(lambda: sender.error, "the sender to hear")
    rig.close()


def operations():
    """And then an exit with nothing closed."""
    context = pyucp.Context()
    _, receiver, endpoint = make_pair(context)
    for size in 0, 1, 4057, 4058, 4059, 16345, 16346, 16347, 2**21:
        assert_reaches(endpoint, receiver, size)
    buffers = [bytearray(100) for _ in range(1000)]
    sends = [endpoint.tag_send(pattern(100, seed), 1) for seed in range(len(buffers))]
    pyucp.wait_all([*sends, *(receiver.tag_recv(buffer, 1) for buffer in buffers)], TIMEOUT)
    assert buffers == [pattern(100, seed) for seed in range(len(buffers))]

    memory = context.mem_map(100_000)
    rkey = endpoint.unpack_rkey(memory.pack_rkey())
    pyucp.wait_all([endpoint.put(pattern(99_992), memory.address + 8, rkey), endpoint.flush()], TIMEOUT)
    assert endpoint.atomic("add", 5, memory.address, rkey).wait(TIMEOUT) == 0
    endpoint.get(buffer := bytearray(100_000), memory.address, rkey).wait(TIMEOUT)
    assert buffer == (5).to_bytes(8, sys.byteorder) + pattern(99_992)

    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    late = context.create_worker()
    assert_reaches(late.connect(receiver.address), receiver, 64)
    late.close()
    assert_reaches(endpoint, receiver, 64)


def interrupted(stride):
    """Raise an exception at each place where the session or the stack handles a message."""
    import pyucp_ofi.peer
    from tests.field.scenes import scene
    from tests.field.strikes import CtrlC
    from tests.field.test_interruptions import sweep_with

    striker = CtrlC(stride, only=("tag", "wireup", pyucp_ofi.peer.__file__))
    sweep_with(striker, scene("tags", os.environ["UCX_TLS"]))
    assert striker.strikes > 10


def what_is_used():
    with pyucp.Context() as context:
        sender, receiver, endpoint = make_pair(context)
        assert_reaches(endpoint, receiver, 64)
        loaded = any("libfabric" in mapping.path for mapping in psutil.Process().memory_maps())
        modules = [name for name in sys.modules if name.startswith("pyucp_ofi")]
        say({"address": len(sender.address), "libfabric": loaded, "modules": modules})


def without_the_library():
    import pyucp_ofi.libfabric

    pyucp_ofi.libfabric.LIBRARY = "libfabric-is-not-installed.so"
    with pytest.raises(pyucp.ConfigError, match=r"libfabric cannot be loaded .*libfabric1"):
        pyucp.Context()
