"""The handle on real libucp, tested with libucp on both sides."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest

from pyucp.base.errors import Busy, ConfigError, MessageTruncated, UcpError, Unreachable
from pyucp.base.status import Status
from pyucp.testing.libucp import LibucpError, LibucpPeer, find_installs
from pyucp.testing.libucp.child import abi
from tests.interop.conftest import install, start_peer  # noqa: F401
from tests.interop.peers import LOST, noise, require_ipv6

# ruff: noqa: F811 (the fixtures above are used by name)

SIZES = [0, 1, 9000, 1 << 20]


@pytest.fixture
def pair(start_peer):
    a, b = start_peer(), start_peer()
    return a, b, a.connect(b.address)


def test_an_install_knows_its_files(install):
    printed = subprocess.run([install.program("ucx_info"), "-v"], capture_output=True, text=True, check=True).stdout
    assert install.version in printed
    assert install.library.name.startswith("libucp.so")
    assert "ucp_tag_send" in install.example("ucp_hello_world.c").read_text()
    with pytest.raises(FileNotFoundError, match="no ucx_nothing in bin"):
        install.program("ucx_nothing")


def test_a_prefix_without_libucp_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("UCX_PREFIX", str(tmp_path))
    with pytest.raises(ConfigError, match=f"UCX_PREFIX names {re.escape(str(tmp_path))}, which has no"):
        find_installs()
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/libucp.so.0").write_text("not a library")
    with pytest.raises(ConfigError, match=r"does not load: .*libucp\.so\.0"):
        find_installs()


def test_without_a_prefix_the_library_path_is_searched(install):
    env = {**os.environ, "UCX_PREFIX": "", "LD_LIBRARY_PATH": str(install.library.parent)}
    program = "from pyucp.testing.libucp import find_installs; [i] = find_installs(); print(i.version, i.prefix)"
    printed = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True).stdout
    assert printed.strip() == f"{install.version} {install.prefix.resolve()}"


C_TYPES = {
    abi.Iov: "ucp_dt_iov_t",
    abi.SockAddr: "ucs_sock_addr_t",
    abi.Handler: "ucp_err_handler_t",
    abi.TagInfo: "ucp_tag_recv_info_t",
    abi.AmRecvParam: "ucp_am_recv_param_t",
    abi.ContextParams: "ucp_params_t",
    abi.WorkerParams: "ucp_worker_params_t",
    abi.WorkerAttr: "ucp_worker_attr_t",
    abi.EpParams: "ucp_ep_params_t",
    abi.RequestParam: "ucp_request_param_t",
    abi.ListenerParams: "ucp_listener_params_t",
    abi.ListenerAttr: "ucp_listener_attr_t",
    abi.ConnRequestAttr: "ucp_conn_request_attr_t",
    abi.AmHandlerParam: "ucp_am_handler_param_t",
    abi.MemMapParams: "ucp_mem_map_params_t",
    abi.MemAttr: "ucp_mem_attr_t",
}


def test_the_structures_are_laid_out_as_in_the_headers(install):
    lines = ["#include <ucp/api/ucp.h>", f'_Static_assert(sizeof(ucs_status_t) == {ctypes.sizeof(abi.status)}, "");']
    for structure, c_type in C_TYPES.items():
        for name, _ in structure._fields_:
            field, mask = getattr(structure, name), "op_attr_mask" if structure is abi.RequestParam else "field_mask"
            name = mask if name == "mask" else name
            same = f"offsetof({c_type}, {name}) == {field.offset} && sizeof((({c_type} *)0)->{name}) == {field.size}"
            lines.append(f'_Static_assert({same}, "{c_type}.{name}");')
    command = ["cc", "-fsyntax-only", f"-I{install.prefix}/include", "-xc", "-"]
    try:
        run = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    except FileNotFoundError:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("reading the headers takes a C compiler")
    assert run.returncode == 0, run.stderr


def test_tagged_messages_arrive_whole_in_every_layout(pair):
    a, b, ep = pair
    for size in [*SIZES, 8 << 20]:
        data, cut = noise(size), size // 3
        for sent_as, room in [(data, size + 5), ([data[:cut], b"", data[cut:]], [cut + 1, size])]:
            sent = ep.tag_send(sent_as, tag=2**64 - 2)
            received = b.wait(b.tag_recv(room, tag=0xFE, mask=0xFF))
            assert (received.sender_tag, received.length, received.data == data) == (2**64 - 2, size, True)
            assert a.wait(sent).status is Status.OK


def test_a_sync_send_waits_for_the_receive_of_a_probed_message(pair):
    a, b, ep = pair
    assert b.tag_probe(3) is None
    sent = ep.tag_send(b"probed", tag=3, sync=True)
    seen = b.wait_until(lambda: b.tag_probe(3))
    assert (seen.sender_tag, seen.length) == (3, 6)
    with pytest.raises(LibucpError, match="not removed"):
        seen.recv()
    a.progress()
    assert not sent.done
    message = b.tag_probe(3, remove=True)
    assert b.tag_probe(3) is None
    assert b.wait(message.recv()).data == b"probed"
    a.wait(sent)


def test_cancel_and_truncation_on_an_endpoint_to_itself(start_peer):
    peer = start_peer(TLS="self,tcp")
    ep = peer.connect(peer.address)
    canceled = peer.tag_recv(8, tag=1)
    assert (canceled.cancel(), canceled.cancel(), canceled.status) == (True, False, Status.CANCELED)
    short = peer.tag_recv(2, tag=1)
    peer.wait(ep.tag_send(b"too long", tag=1))
    with pytest.raises(MessageTruncated):
        peer.wait(short)
    assert (short.sender_tag, short.length) == (1, 8)
    assert "self" in ep.explain()


def test_a_held_peer_moves_only_when_told_to(pair):
    a, b, ep = pair
    a.wait(ep.flush())
    received = b.tag_recv(1, tag=1)
    with b.held():
        ep.tag_send(b"x", tag=1)
        with pytest.raises(TimeoutError, match="tag_recv"):
            b.wait(received, timeout=0.1)
        b.wait(received, progress=b.progress)
    ep.tag_send(b"y", tag=1)
    assert b.wait(b.tag_recv(1, tag=1)).data == b"y"


@pytest.mark.parametrize("features", [["tag"], ["tag", "wakeup"]], ids=" ".join)
def test_an_idle_peer_leaves_the_core_free_and_still_answers(start_peer, features):
    a, b = start_peer(), start_peer(options={"features": features})
    received = b.tag_recv(1, tag=1)
    process = psutil.Process(b.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(0.4)
    assert sum(process.cpu_times()[:2]) - before < 0.1
    a.connect(b.address).tag_send(b"x", tag=1)
    assert b.wait(received).data == b"x"


def test_a_lost_peer_reaches_the_error_callback(start_peer):
    a, b = start_peer(), start_peer()
    ep = a.connect(b.address, error_mode="peer")
    sent = ep.tag_send(b"x", tag=1, sync=True)
    b.wait_until(lambda: b.tag_probe(1))
    b.kill()
    assert a.wait_until(lambda: ep.errors)[0] in LOST
    assert a.wait(sent, check=False).status in LOST
    a.wait(ep.close(force=True), check=False)
    with pytest.raises(LibucpError, match="the endpoint is closed"):
        ep.flush()


def test_a_crash_is_reported_with_the_childs_output(install):
    peer = LibucpPeer(install)
    received = peer.tag_recv(1, tag=1)
    os.kill(peer.pid, signal.SIGSEGV)
    with pytest.raises(
        LibucpError, match=r"(?s)died of signal 11.*waited for tag_recv.*output ends.*Segmentation fault"
    ):
        peer.wait(received)
    with pytest.raises(LibucpError, match="died of signal 11"):
        peer.close()


def test_a_silent_child_is_killed_and_reported(install):
    peer = LibucpPeer(install)
    peer._child.timeout = 0.2
    os.kill(peer.pid, signal.SIGSTOP)
    with pytest.raises(LibucpError, match=r"no answer to connect in 0\.2 s"):
        peer.connect(bytes(1 << 20))  # more than a pipe holds
    assert not psutil.pid_exists(peer.pid)


def test_the_child_dies_with_its_parent(install):
    program = "from pyucp.testing.libucp import LibucpPeer; print(LibucpPeer().pid, flush=True); input()"
    env = {**os.environ, "UCX_PREFIX": str(install.prefix)}
    command = [sys.executable, "-c", program]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
    deadline = time.monotonic() + 20
    try:
        while child.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.01)
    except psutil.NoSuchProcess:
        pass


def test_bad_settings_and_arguments_are_named(install):
    with pytest.raises(UcpError, match=r"(?s)ucp_init_version: NO_DEVICE.*pigeon"):
        LibucpPeer(install, {"UCX_TLS": "pigeon"})
    with LibucpPeer(install) as peer:
        with pytest.raises(ValueError, match="tag is -1"):
            peer.tag_recv(1, tag=-1)
        with pytest.raises(LibucpError, match="count of bytes"):
            peer.tag_recv(-1, tag=1)
        with pytest.raises(LibucpError, match="error_mode is 'all'"):
            peer.connect(peer.address, error_mode="all")
        with pytest.raises(ValueError, match="loopback only"):
            peer.listen("192.0.2.1")
        with pytest.raises(Unreachable):
            peer.connect(b"\x20" + bytes(range(8)) + b"\xff")
        assert any("no active messages transport" in line for line in peer.complaints())


def test_a_listener_accepts_and_rejects_and_streams_flow(start_peer):
    server, client = start_peer(tolerate=["in use", "failed to create"]), start_peer(options={"client_id": 77})
    listener = server.listen()
    with pytest.raises(Busy):
        server.listen(port=listener.port)
    refused = client.connect(("127.0.0.1", listener.port))
    server.wait_until(listener.take).reject()
    assert client.wait_until(lambda: refused.errors) == [Status.REJECTED]

    ep = client.connect(("127.0.0.1", listener.port), send_client_id=True)
    request = server.wait_until(listener.take)
    assert (request.client_address[0], request.client_id) == ("127.0.0.1", 77)
    accepted = request.accept()
    data = noise(100_000)
    whole = accepted.stream_recv([7, len(data) - 7], waitall=True)
    client.wait(ep.stream_send([data, b"tail"]))
    assert server.wait(whole).data == data
    client.wait(ep.flush())
    assert server.wait(accepted.stream_recv(100)).data == b"tail"
    client.wait(ep.close())
    assert server.wait_until(lambda: accepted.errors) == [Status.CONNECTION_RESET]
    listener.close()


def test_a_listener_on_ipv6_loopback(install, start_peer):
    require_ipv6(install)
    server, client = start_peer(TCP_AF_PRIO="inet6"), start_peer(TCP_AF_PRIO="inet6")
    listener = server.listen("::1")
    client.connect(("::1", listener.port)).tag_send(b"six", tag=6)
    request = server.wait_until(listener.take)
    request.accept()
    assert (request.client_address[0], server.wait(server.tag_recv(3, tag=6)).data) == ("::1", b"six")


def test_active_messages_are_fetched_declined_and_answered(pair):
    a, b, ep = pair
    inbox, answers = b.am_inbox(5), a.am_inbox(6)
    for size in SIZES:
        ep.am_send(5, b"head", noise(size), protocol="eager")
        message = b.wait_until(inbox.take)
        assert (message.header, message.data == noise(size), message.reply_ep) == (b"head", True, None)

    sent = ep.am_send(5, b"", noise(5000), protocol="rndv", reply=True)
    message = b.wait_until(inbox.take)
    assert (message.data, message.length) == (None, 5000)
    assert b.wait(message.recv()).data == noise(5000)
    a.wait(sent)
    message.reply_ep.am_send(6, b"answer", reply=True)
    answer = a.wait_until(answers.take)
    assert (answer.header, answer.reply_ep) == (b"answer", ep)

    sent = ep.am_send(5, b"", noise(5000), protocol="rndv")
    b.wait_until(inbox.take).decline()
    a.wait(sent)
    assert a.max_am_header > 1000


@pytest.mark.parametrize("allocate", [False, True])
def test_put_and_get_reach_mapped_memory(pair, allocate):
    a, b, ep = pair
    memory = b.mem_map(1 << 20, allocate=allocate)
    rkey = ep.unpack_rkey(memory.pack_rkey())
    ep.put(noise(300_000), memory.address + 3, rkey)
    a.fence()
    a.wait(a.flush())
    assert memory.read(0, 300_004) == bytes(3) + noise(300_000) + b"\0"
    memory.write(b"written", offset=500_000)
    assert a.wait(ep.get(8, memory.address + 500_000, rkey)).data == b"written\0"
    with pytest.raises(LibucpError, match="outside a region"):
        memory.write(b"xx", offset=memory.length - 1)
    memory.unmap()


@pytest.mark.parametrize("size", [4, 8])
def test_each_atomic_gives_the_old_value_and_leaves_the_new(pair, size):
    a, b, ep = pair
    memory = b.mem_map(8)
    target = memory.address, ep.unpack_rkey(memory.pack_rkey())
    steps = [("add", -1, None, 256**size - 1), ("and", 12, None, 12), ("or", 5, None, 13), ("xor", 9, None, 4)]
    steps += [("swap", 20, None, 20), ("cswap", 30, 21, 20), ("cswap", 30, 20, 30)]
    old = 0
    for op, value, compare, new in steps:
        assert a.wait(ep.atomic(op, value, *target, size=size, compare=compare)).value == old
        assert int.from_bytes(memory.read(0, size), sys.byteorder) == (old := new)
    assert a.wait(ep.atomic("add", 1, *target, size=size, fetch=False)).value is None
    a.wait(ep.flush())
    assert int.from_bytes(memory.read(0, size), sys.byteorder) == 31
