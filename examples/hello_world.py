"""Hello world between two processes, either of which may be UCX's own `ucp_hello_world.c`.

    python examples/hello_world.py                 # the server
    python examples/hello_world.py -n localhost    # the client

A worker is reached by its address, which has to get to the peer somehow: here, over a plain socket.

    server --socket--> client    the server's worker address
    server <---tag---- client    the client's worker address
    server ----tag---> client    a string

Between two hosts, give the server `--bind ADDRESS`, and set UCX_NET_DEVICES on both.
"""

import argparse
import select
import socket
import string
import struct
import sys
import time

import pyucp

TAG = 0x1337A880
LENGTH = struct.Struct("<Q")  # goes before every address and string
TIMEOUT = 30


def server(worker, sock, size):
    sock.sendall(with_length(worker.address))
    client_address = receive(worker)
    endpoint = worker.connect(client_address)
    text = (string.ascii_uppercase * (size // 26 + 1))[: size - 1]
    endpoint.tag_send(with_length(text.encode() + b"\0"), TAG).wait(TIMEOUT)
    endpoint.close().wait(TIMEOUT)


def client(worker, sock):
    with sock.makefile("rb") as stream:
        (length,) = LENGTH.unpack(stream.read(LENGTH.size))
        server_address = stream.read(min(length, 65536))
    endpoint = worker.connect(server_address)
    endpoint.tag_send(with_length(worker.address), TAG).wait(TIMEOUT)
    print(receive(worker).rstrip(b"\0").decode(errors="replace"))
    endpoint.close().wait(TIMEOUT)


def with_length(data):
    return LENGTH.pack(len(data)) + data


def receive(worker):
    """Take a message of unknown size: a probe tells how large a buffer it needs."""
    message = progress_until(worker, lambda: worker.tag_probe(TAG, remove=True))
    buffer = bytearray(message.length)
    message.recv(buffer).wait(TIMEOUT)
    return bytes(buffer[LENGTH.size :])


def barrier(worker, sock):
    """Stay until the peer is done too: closing its endpoint needs answers from our worker."""
    sock.sendall(bytes(4))
    progress_until(worker, lambda: select.select([sock], [], [], 0)[0])
    sock.recv(4)


def progress_until(worker, look):
    """Nothing moves unless the worker is driven, by `progress` or by waiting on a request."""
    deadline = time.monotonic() + TIMEOUT
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the peer has been silent for {TIMEOUT} s")
        if not worker.progress():
            time.sleep(0.001)
    return found


def meet(args):
    if args.server:
        return socket.create_connection((args.server, args.port), TIMEOUT)
    with socket.create_server((args.bind, args.port)) as listener:
        print(f"Waiting for connection on {args.bind} port {listener.getsockname()[1]}", file=sys.stderr)
        return listener.accept()[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-n", dest="server", help="the server's host; without it, be the server")
    parser.add_argument("-p", dest="port", type=int, default=13337, help="the socket's port (13337)")
    parser.add_argument("-s", dest="size", type=int, default=16, help="bytes that the server sends (16)")
    parser.add_argument("--bind", default="127.0.0.1", help="where the server listens (127.0.0.1)")
    args = parser.parse_args()
    if not 0 <= args.port <= 65535:
        parser.error("-p is a port, from 0 to 65535")
    if args.size < 1:
        parser.error("-s counts the string's closing NUL, so it is at least 1")

    with meet(args) as sock, pyucp.Context() as context:
        worker = context.create_worker()
        if args.server:
            client(worker, sock)
        else:
            server(worker, sock, args.size)
        barrier(worker, sock)


if __name__ == "__main__":
    try:
        main()
    except (OSError, struct.error, pyucp.UcpError) as error:
        sys.exit(f"hello world failed: {error}")
