"""A large message is never copied whole, on either side."""

import sys

import numpy as np
import pytest

import pyucp
from tests.support import TIMEOUT, Child, hear, say

SIZE = 256 << 20
ALLOWED = 16 << 20


def peak_memory():
    import resource  # Windows has none

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def transfer_each_way_of_sending(sending):
    """Says how far each transfer has raised the peak of this process's memory, and whether its data was right."""
    with pyucp.Context() as context:
        worker, data, inbox = context.create_worker(), np.ones(SIZE // 8, np.int64), []
        worker.set_am_handler(1, inbox.append)
        memory = context.mem_map(data)
        say([worker.address.hex(), memory.address, memory.pack_rkey().hex()])
        address, remote, packed = hear()
        endpoint = worker.connect(bytes.fromhex(address))
        rkey = endpoint.unpack_rkey(bytes.fromhex(packed))

        def meet():
            pyucp.wait_all([endpoint.flush(), endpoint.tag_send(b"", 9), worker.tag_recv(bytearray(), 9)], TIMEOUT)

        ways = {
            "tag": (lambda: endpoint.tag_send(data, 1), lambda: worker.tag_recv(data, 1)),
            "am": (lambda: endpoint.am_send(1, b"head", data), lambda: inbox.pop().recv(data)),
            "stream": (lambda: endpoint.stream_send(data), lambda: endpoint.stream_recv(data, waitall=True)),
            "put": (lambda: endpoint.put(data, remote, rkey), endpoint.flush),
            "get": (endpoint.flush, lambda: endpoint.get(data, remote, rkey)),
            "strided": (lambda: endpoint.tag_send(data[::-1], 1), lambda: worker.tag_recv(data[::-1], 1)),
        }
        meet()
        report, before = {}, peak_memory()
        for number, (name, (send, receive)) in enumerate(ways.items(), 2):
            data[:] = number if sending else 0
            meet()
            start = send if sending else receive
            first = sending != (name == "stream")  # a stream that nobody reads is kept, so its receive comes first
            request = start() if first else None
            meet()
            (start() if request is None else request).wait(TIMEOUT)
            meet()
            meet()
            report[name] = [peak_memory() - before, bool(data.min() == data.max() == number)]
        say(report)


@pytest.mark.skipif(sys.platform == "win32", reason="needs getrusage")
def test_256_mib_add_under_16_mib_to_either_process():
    with Child(transfer_each_way_of_sending, True) as sender, Child(transfer_each_way_of_sending, False) as receiver:
        cards = sender.hear(), receiver.hear()
        receiver.say(cards[0])
        sender.say(cards[1])
        for child in sender, receiver:
            report = child.hear()
            assert {name: (growth < ALLOWED, right) for name, (growth, right) in report.items()} == dict.fromkeys(
                report, (True, True)
            ), report
