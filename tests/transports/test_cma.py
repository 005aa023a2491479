"""cma: its contract, the rendezvous that it serves, and what happens when the system or the sender says no."""

import ctypes
import os
import struct

import pytest

import pyucp
from pyucp.config.reading import read_settings
from pyucp.testing import check_transport
from pyucp.transports import cma
from pyucp.transports.locality import Locality
from pyucp.transports.registry import survey
from tests.support import TIMEOUT, Child, hear, pattern, progress_until, say
from tests.transports.shared_memory import meet, needs, schemes_used

pytestmark = [needs("posix"), needs("cma")]

SIZE = 3 << 20
SETTINGS = {"TLS": "posix,cma", "CMA_ALLOW_PTRACE": "y", "RNDV_THRESH": "64k"}
ENV = {"UCX_TLS": "posix,cma", "PYUCP_CMA_ALLOW_PTRACE": "y", "UCX_RNDV_THRESH": "64k"}


@pytest.fixture
def yama(monkeypatch, tmp_path):
    """Stages a ptrace scope for a process with no capabilities. Gives the calls that would have relaxed it."""
    calls, prctl = [], cma._prctl

    def record(option, argument=0):
        return calls.append(argument) or 0 if option == cma._PR_SET_PTRACER else prctl(option, argument)

    def stage(scope):
        (tmp_path / "ptrace_scope").write_text(f"{scope}\n")
        monkeypatch.setattr(cma, "YAMA_SCOPE", tmp_path / "ptrace_scope")
        monkeypatch.setattr(cma, "_CAP_SYS_PTRACE", 0)
        monkeypatch.setattr(cma, "_prctl", record)
        return calls

    return stage


def transfer(context, data):
    """The protocols that took the data from one new worker to another."""
    a, b, buffer = context.create_worker(), context.create_worker(), bytearray(len(data))
    with schemes_used() as used:
        pyucp.wait_all([b.tag_recv(buffer, 1), a.connect(b.address).tag_send(data, 1)], TIMEOUT)
    assert buffer == data
    return used


def refuse_cma():
    """From now on the system answers this process's cma calls with EPERM, as a container's seccomp profile may."""
    read, write = {"x86_64": (310, 311), "aarch64": (270, 271)}[os.uname().machine]
    load_number, jump_if_equal, give, allow, eperm = 0x20, 0x15, 0x06, 0x7FFF0000, 0x00050001
    steps = [
        (load_number, 0, 0, 0),
        (jump_if_equal, 2, 0, read),
        (jump_if_equal, 1, 0, write),
        (give, 0, 0, allow),
        (give, 0, 0, eperm),
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl, no_new_privileges, set_seccomp, zero = ctypes.CDLL(None).prctl, 38, 22, ctypes.c_long(0)
    assert not prctl(no_new_privileges, ctypes.c_long(1), zero, zero, zero)
    assert not prctl(set_seccomp, ctypes.c_long(2), struct.pack("HP", len(steps), ctypes.addressof(program)))


def echo(refused):
    worker, _, endpoint = meet()
    if refused:
        refuse_cma()
    with schemes_used() as used:
        for _ in range(2):
            worker.tag_recv(buffer := bytearray(SIZE), 1).wait(TIMEOUT)
            endpoint.tag_send(buffer, 1).wait(TIMEOUT)
    say(sorted(used))
    worker.close()


def survey_when_refused():
    refuse_cma()
    say([next(each.absent for each in survey(read_settings({})) if each.name == "cma"), repr(pyucp.Context())])


def announce():
    _, _, endpoint = meet()
    endpoint.tag_send(b"", 0, sync=True).wait(TIMEOUT)
    endpoint.tag_send(pattern(SIZE), 1)
    hear()


def test_it_keeps_the_contract():
    report = check_transport(cma.CmaTransport, {"CMA_ALLOW_PTRACE": "y"})
    assert [report[f"cma/memory: {check}"] for check in ("put", "get", "protection")] == ["passed"] * 3


@pytest.mark.parametrize("kind", [bytes, bytearray])
@pytest.mark.parametrize(("scheme", "protocol"), [("auto", "rndv/get/zcopy"), ("put_zcopy", "rndv/put/zcopy")])
def test_a_large_message_is_copied_once(make_context, scheme, protocol, kind):
    used = transfer(make_context(**SETTINGS, RNDV_SCHEME=scheme), kind(pattern(SIZE)))
    assert protocol in used
    assert "rndv/am/bcopy" not in used


@pytest.mark.parametrize("scheme", ["auto", "put_zcopy"])
@pytest.mark.parametrize("refused", [False, True])
def test_a_refused_copy_goes_in_frames(make_context, scheme, refused):
    worker = make_context(**SETTINGS, RNDV_SCHEME=scheme).create_worker()
    with Child(echo, refused, env={**ENV, "UCX_RNDV_SCHEME": scheme}) as child, schemes_used() as used:
        endpoint = worker.connect(child.meet(worker))
        for seed in range(2):
            buffer = bytearray(SIZE)
            pyucp.wait_all([worker.tag_recv(buffer, 1), endpoint.tag_send(pattern(SIZE, seed), 1)], TIMEOUT)
            assert buffer == pattern(SIZE, seed)
        assert ("rndv/am/bcopy" in {*used, *child.hear(worker)}) == refused
        child.finish(worker)


def test_a_system_that_refuses_it_from_the_start_says_so():
    with Child(survey_when_refused, env=ENV) as child:
        absent, context = child.hear()
    assert "refuses process_vm_readv" in absent
    assert ("posix" in context, "cma" in context) == (True, False)


@pytest.mark.parametrize("allowed", [False, True])
def test_being_read_is_opt_in_under_yama(make_context, yama, allowed):
    relaxations = yama(1)
    config = {**SETTINGS, "CMA_ALLOW_PTRACE": "y" if allowed else "n"}
    used = transfer(make_context(**config), pattern(SIZE))
    assert ("rndv/get/zcopy" in used, "rndv/am/bcopy" in used, bool(relaxations)) == (allowed, not allowed, allowed)
    remark = next(each.remark for each in survey(read_settings(config)) if each.name == "cma")
    assert remark is None if allowed else "PYUCP_CMA_ALLOW_PTRACE=y" in remark


@pytest.mark.parametrize("scope", [2, 3])
def test_a_stricter_yama_leaves_it_out(make_context, yama, scope):
    relaxations = yama(scope)
    assert "rndv/am/bcopy" in transfer(make_context(**SETTINGS), pattern(SIZE))
    assert f"ptrace_scope is {scope}" in next(each.absent for each in survey(read_settings({})) if each.name == "cma")
    assert relaxations == []


def test_a_buffer_that_its_sender_gave_up_is_not_taken_for_the_message(make_context):
    a, b = (make_context(**SETTINGS).create_worker() for _ in range(2))
    data = bytearray(pattern(SIZE))
    endpoint = a.connect(b.address)
    sent = endpoint.tag_send(data, 1)
    progress_until(lambda: b.tag_probe(1), a, b)
    endpoint.close(force=True)
    assert sent.status is pyucp.Status.CANCELED
    data[:] = bytes(SIZE)
    with pytest.raises(pyucp.ConnectionReset, match="taken its buffer back"):
        b.tag_recv(bytearray(SIZE), 1).wait(TIMEOUT)  # it reads at once, before it has heard of the close


def test_a_sender_that_dies_before_it_is_read_fails_the_receive(make_context):
    worker = make_context(**SETTINGS).create_worker()
    with Child(announce, env=ENV) as child:
        child.meet(worker)
        worker.tag_recv(bytearray(), 0).wait(TIMEOUT)
        progress_until(lambda: worker.tag_probe(1), worker)
    with pytest.raises(pyucp.ConnectionReset, match=f"process {child.process.pid} ended"):
        worker.tag_recv(bytearray(SIZE), 1).wait(TIMEOUT)


def test_a_pid_namespace_is_read_from_the_address_of_any_release():
    here = Locality(host=1, ipc_namespace=None, pid_namespace=0xF0000123)
    interface, pid = cma.CmaInterface(cma._DEVICE, here, None), struct.pack("<I", 7 | 1 << 31)
    for inode, reachable in (0xF0000123, True), (0xF0000124, False):
        for address in pid + struct.pack("<I", inode), pid + struct.pack("<4xQ", inode):
            assert (interface.why_unreachable(here.device_address, address) is None) == reachable
