"""One end of an exchange of tags between two hosts: python -m tests.cluster.lan_peer pyucp|libucp ROLE [HOST]

It prints how it can be reached, reads the same of the other end, and prints "ok" when both ways have worked.
"""

import contextlib
import os
import select
import sys

import pyucp

LIMIT = 60
SIZES = (8, 20_000, 1 << 20)


def payload(size):
    return bytes(range(251)) * (size // 251) + bytes(size % 251)


class Ours:
    def __init__(self, stack):
        self.worker = stack.enter_context(pyucp.Context()).create_worker()

    def listen(self, host):
        return self.worker.listen(host)

    def accept(self, listener):
        return listener.accept().wait(LIMIT)

    def exchange(self, endpoint, size):
        buffer = bytearray(size)
        pyucp.wait_all([self.worker.tag_recv(buffer, size), endpoint.tag_send(payload(size), size, sync=True)], LIMIT)
        return buffer

    def finish(self, endpoint):
        endpoint.flush().wait(LIMIT)
        print("ok", repr(endpoint.explain()), flush=True)
        while not stdin_closed():
            self.worker.progress()


class Theirs:
    def __init__(self, stack):
        from pyucp.testing.libucp import LibucpPeer

        self.worker = stack.enter_context(LibucpPeer(env={"UCX_NET_DEVICES": "wlan0"}, timeout=LIMIT))

    def listen(self, host):
        return self.worker.listen(host, exposed=True)

    def accept(self, listener):
        return self.worker.wait_until(listener.take).accept()

    def exchange(self, endpoint, size):
        received, sent = self.worker.tag_recv(size, size), endpoint.tag_send(payload(size), size, sync=True)
        self.worker.wait(sent)
        return self.worker.wait(received).data

    def finish(self, endpoint):
        print("ok", self.worker.complaints(), flush=True)
        sys.stdin.read()


def stdin_closed():
    return bool(select.select([sys.stdin], [], [], 0.01)[0])


def main(kind, role, host=None):
    with contextlib.ExitStack() as stack:
        side = {"pyucp": Ours, "libucp": Theirs}[kind](stack)
        listener = side.listen(host) if role == "server" else None
        print(f"{host}:{listener.port}" if listener else side.worker.address.hex(), flush=True)
        other = input()
        if listener:
            endpoint = side.accept(listener)
        elif role == "client":
            host, port = other.split(":")
            endpoint = side.worker.connect((host, int(port)))
        else:
            endpoint = side.worker.connect(bytes.fromhex(other))
        for size in SIZES:
            assert side.exchange(endpoint, size) == payload(size)
        side.finish(endpoint)
        if kind == "libucp":
            side.worker.kill()
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
