"""A client and a server that meet by socket address. Either may be UCX's own `ucp_client_server.c`.

    python examples/client_server.py -c tag                 # the server, for one client
    python examples/client_server.py -c tag -a 127.0.0.1    # the client

    client ---> server    a string, -i times, by stream, tag or active message
    client <--- server    the string once more, to say that all has arrived; then the client closes

Give both sides the same -c, -i and -s. The C program of UCX 1.13 has no last step: for it, pass --no-fin.
"""

import argparse
import contextlib
import string
import sys
from collections import deque

import pyucp

TAG, AM_ID = 0xCAFE, 0
TIMEOUT = 30


class Streams:
    def __init__(self, worker):
        self.worker = worker

    def send(self, endpoint, data):
        return endpoint.stream_send(data)

    def receive(self, endpoint, buffer):
        return endpoint.stream_recv(buffer, waitall=True)


class Tags(Streams):
    def send(self, endpoint, data):
        return endpoint.tag_send(data, TAG)

    def receive(self, endpoint, buffer):
        return self.worker.tag_recv(buffer, TAG)


class ActiveMessages:
    """A message with no handler is dropped, so the handler is set before any peer can connect."""

    def __init__(self, worker):
        self.worker = worker
        self.arrived = deque()
        worker.set_am_handler(AM_ID, self.arrived.append)  # a message may be kept, and its data fetched later

    def send(self, endpoint, data):
        return endpoint.am_send(AM_ID, data=data)

    def receive(self, endpoint, buffer):
        while not self.arrived:
            if not self.worker.progress() and not self.worker.wait(TIMEOUT):
                raise TimeoutError(f"no active message came in {TIMEOUT} s")
        return self.arrived.popleft().recv(buffer)


KINDS = {"stream": Streams, "tag": Tags, "am": ActiveMessages}


def server(worker, kind, args):
    with worker.listen(args.listen, args.port) as listener:
        print(f"Listening on {listener.host} port {listener.port}", file=sys.stderr)
        endpoint = listener.accept().wait()
    for _ in range(args.iterations):
        show(kind, endpoint, args.size)
    if args.fin:
        kind.send(endpoint, greeting(args.size)).wait(TIMEOUT)
        with contextlib.suppress(pyucp.ConnectionReset):  # a read that only the client's leaving ends
            endpoint.stream_recv(bytearray(1)).wait(TIMEOUT)
    endpoint.close(force=True)


def client(worker, kind, args):
    endpoint = worker.connect((args.address, args.port))
    for _ in range(args.iterations):
        kind.send(endpoint, greeting(args.size)).wait(TIMEOUT)
    if args.fin:
        show(kind, endpoint, args.size)
    with contextlib.suppress(pyucp.ConnectionReset):  # with --no-fin the server may hang up first
        endpoint.close().wait(TIMEOUT)


def greeting(size):
    return (string.ascii_uppercase * (size // 26 + 1))[: size - 1].encode() + b"\0"


def show(kind, endpoint, size):
    buffer = bytearray(size)
    kind.receive(endpoint, buffer).wait(TIMEOUT)
    print(buffer.rstrip(b"\0").decode(errors="replace"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-a", dest="address", help="the server's address; without it, be the server")
    parser.add_argument("-l", dest="listen", default="127.0.0.1", help="where the server listens")
    parser.add_argument("-p", dest="port", type=int, default=13337, help="the server's port; with 0 it picks one")
    parser.add_argument("-c", dest="kind", choices=KINDS, default="stream", help="how to send")
    parser.add_argument("-i", dest="iterations", type=int, default=1, help="how many strings")
    parser.add_argument("-s", dest="size", type=int, default=16, help="bytes in each, with its final NUL")
    parser.add_argument("--no-fin", dest="fin", action="store_false", help="leave out the server's answer")
    args = parser.parse_args()
    if args.size < 1:
        parser.error("-s must be at least 1")
    try:
        with pyucp.Context() as context:
            worker = context.create_worker()
            (client if args.address else server)(worker, KINDS[args.kind](worker), args)
    except (pyucp.UcpError, TimeoutError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
