"""Field case 11: the receive that never matched."""

import logging
import re
import sys

import pytest

import pyucp
from pyucp.testing import Deadlock
from tests.study.programs import calm
from tests.support import SIZES, TIMEOUT, connected, progress_until


def this_line():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def test_field_case_11_the_timeout_and_the_close_name_the_message_that_nearly_matches(make_context, caplog):
    a, b, endpoint = connected(make_context, ADDRESS_DEBUG_INFO="y")
    receive = b.tag_recv(bytearray(1), 7)
    for tag in 0xFFFF_0000, 4, 0x1_0000_0007, 0x1_0000_0007:
        endpoint.tag_send(b"x", tag)
    progress_until(lambda: len(b.unexpected_messages()) == 4, a, b)
    with pytest.raises(TimeoutError) as timeout:
        receive.wait(0)
    told = r"tag 0x7 on b.*of 4 queued the nearest is tag 0x100000007 .*in bit 32; then tag 0x4 .*in bits 0, 1\b"
    for text in str(timeout.value), receive.explain(), repr(receive), b.explain():
        assert re.search(told, text)
    assert "0xffff0000" not in receive.explain()
    with caplog.at_level(logging.WARNING, "pyucp"):
        b.close()
    (summary,) = caplog.messages
    assert re.search(r"never received: 4\n +tag 0xffff0000 \(1 bytes from \S", summary)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("traced", [True, False])
def test_field_case_11_with_tracing_the_receive_that_took_the_message_is_named(make_context, tmp_path, size, traced):
    _, b, endpoint = connected(make_context, TRACE=str(tmp_path) if traced else "")
    wildcard, line = b.tag_recv(bytearray(size), 0, 0xF0), this_line()
    exact = b.tag_recv(bytearray(size), 7)
    pyucp.wait_all([endpoint.tag_send(bytes(size), 7), wildcard], TIMEOUT)
    with pytest.raises(TimeoutError, match="none is queued") as timeout:
        exact.wait(0)
    thief = f"tag 0x7 ({size} bytes), was taken by an earlier tag_recv of tag 0x0 under mask 0xf0, posted at {line}"
    assert str(timeout.value).endswith(thief) is traced
    assert "taken" not in b.tag_recv(bytearray(1), 8).explain()


def test_a_wildcard_is_blamed_before_a_later_receive_of_the_same_tag():
    sim, a, b = calm("a", "b")
    endpoint = a.connect(b.address)
    for _ in range(3):
        endpoint.tag_send(b"x", 7)
    sim.run()
    _, line = b.tag_recv_alloc(0, 0), this_line()
    with pytest.raises(Deadlock, match=re.escape(f"under mask 0x0, posted at {line}")):
        pyucp.wait_all([b.tag_recv(bytearray(1), 7) for _ in range(3)])


def test_a_probe_that_removed_the_message_is_named():
    sim, a, b = calm("a", "b")
    a.connect(b.address).tag_send(b"x", 7)
    sim.run()
    _, line = b.tag_probe(0, 0, remove=True), this_line()
    assert b.tag_recv(bytearray(1), 7).explain().endswith(f"a tag_probe with remove, at {line}")


def test_bits_outside_the_mask_are_not_blamed_and_many_are_counted():
    sim, a, b = calm("a", "b")
    a.connect(b.address).tag_send(b"x", 0xFFFF_0001)
    sim.run()
    assert b.tag_recv(bytearray(1), 0, 0xFF).explain().endswith("differs in bit 0")
    assert b.tag_recv(bytearray(1), 1).explain().endswith("differs in 16 bits (0xffff0000)")
