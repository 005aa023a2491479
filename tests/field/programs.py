"""The other processes of the field cases. They import no pytest, so that they start quickly."""

import contextlib
import signal
import socket
import threading
import time

import psutil

import pyucp
from tests.support import CONFIG, TIMEOUT, hear, pattern, progress_until, say


def meet(context):
    worker = context.create_worker()
    say(worker.address.hex())
    return worker, bytes.fromhex(hear())


def stall_in_a_transfer(role, size, config, error_mode):
    """Takes part in one large message, and stops for good once that is under way."""
    worker, address = meet(pyucp.Context(config))
    endpoint = worker.connect(address, error_mode=error_mode)
    endpoint.tag_send(b"", 0, sync=True).wait(TIMEOUT)
    buffer = bytearray(b"\1") * size if role == "sender" else bytearray(size)
    say("wired")
    hear()  # the peer has stopped reading. One that kept pace would let a single call send it all
    request = endpoint.tag_send(buffer, 1) if role == "sender" else worker.tag_recv(buffer, 1)
    # One round at a time, on the test's word, so that the transfer cannot finish by surprise.
    while True:
        say([buffer[0], request.done])
        hear()
        worker.progress()


def send_close_exit(size, count, how):
    with pyucp.Context(CONFIG) as context:
        worker, address = meet(context)
        endpoint = worker.connect(address)
        worker.tag_recv(bytearray(), 0).wait(TIMEOUT)
        pyucp.wait_all([endpoint.tag_send(pattern(size, number), 1) for number in range(count)], TIMEOUT)
        endpoint.stream_send(pattern(size)).wait(TIMEOUT)
        if how == "endpoint":
            endpoint.close().wait(TIMEOUT)
        # What the peer keeps sending is left unreceived on purpose.
        while worker.tag_probe(0, 0, remove=True):
            pass


def all_to_all_then_close(rank, sizes):
    with pyucp.Context(CONFIG) as context:
        worker = context.create_worker()
        say(worker.address.hex())
        peers = {peer: worker.connect(bytes.fromhex(address)) for peer, address in enumerate(hear()) if peer != rank}
        buffers = {(peer, size): bytearray(size) for peer in peers for size in sizes}
        requests = [worker.tag_recv(buffer, peer) for (peer, _), buffer in buffers.items()]
        requests += [peers[peer].tag_send(pattern(size, rank), rank) for peer, size in buffers]
        pyucp.wait_all(requests, TIMEOUT)
        pyucp.wait_all([endpoint.close() for endpoint in peers.values()], TIMEOUT)
    say(all(buffer == pattern(size, peer) for (peer, size), buffer in buffers.items()))


def wire_up_and_wait():
    worker, address = meet(pyucp.Context(CONFIG))
    worker.connect(address).tag_send(b"", 0, sync=True).wait(TIMEOUT)
    say("wired")
    worker.tag_recv(bytearray(), 2).wait()


def wait_through_ctrl_c(size, connect_waits):
    """Each wait is on a peer that makes no progress until the wait has been interrupted."""

    def interrupted(wait):
        try:
            say("waiting")
            wait()
        except KeyboardInterrupt:
            say("interrupted")

    def wait_twice(request):
        interrupted(request.wait)
        request.wait(TIMEOUT)
        say("done")
        hear()

    with pyucp.Context(CONFIG) as context:
        worker, address = meet(context)
        endpoint, buffer = worker.connect(address), bytearray(size)
        if connect_waits:  # which over shared memory it never does
            wait_twice(endpoint.ready())
        wait_twice(worker.tag_recv(buffer, 1))
        wait_twice(endpoint.tag_send(buffer, 2, sync=True))
        endpoint.tag_send(b"", 3)
        wait_twice(endpoint.flush())
        endpoint.tag_send(b"", 4)
        wait_twice(endpoint.close())
        worker.connect(address).tag_send(b"", 5)
        interrupted(lambda: worker.close(timeout=None))
        worker.close(TIMEOUT)
        say("done")


def report_signal_handlers():
    with pyucp.Context() as context:
        context.create_worker()
        handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        say([number for number, handler in handlers.items() if callable(handler)])
        say([handlers[signal.SIGINT] is signal.default_int_handler, signal.set_wakeup_fd(-1)])


def wait_idly(worker_count):
    with pyucp.Context() as context:
        worker, address = meet(context)
        for _ in range(worker_count - 1):
            context.create_worker()
        worker.connect(address).tag_send(b"", 0, sync=True).wait(TIMEOUT)
        receive = worker.tag_recv(bytearray(1), 1)
        cpu, wall = time.process_time(), time.monotonic()
        say("waiting")
        receive.wait()
        say((time.process_time() - cpu) / (time.monotonic() - wall))


def send_then_receive(size, patience):
    with pyucp.Context() as context:
        worker, address = meet(context)
        send = worker.connect(address).tag_send(pattern(size), 1)
        progress_until(lambda: worker.tag_probe(1), worker)  # the peer has sent too
        try:
            say(send.wait(patience))
        except TimeoutError as error:
            say(str(error))
        go_on = threading.Thread(target=hear)
        go_on.start()
        progress_until(lambda: not go_on.is_alive(), worker)
        pyucp.wait_all([send, worker.tag_recv(buffer := bytearray(size), 1)], TIMEOUT)
        say(buffer == pattern(size))


def make_a_context():
    try:
        with pyucp.Context() as context:
            say(repr(context.create_worker()))
    except pyucp.ConfigError as error:
        say(str(error))


def report_listening_hosts():
    with pyucp.Context() as context:
        a, b = context.create_worker(), context.create_worker()
        pyucp.wait_all([a.connect(b.address).tag_send(b"x", 1, sync=True), b.tag_recv(bytearray(1), 1)], TIMEOUT)
        listening = [each for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
        say(sorted({each.laddr.ip for each in listening}))


def exchange_without(names):
    """As on a system that lacks these parts of `select`, `selectors` and `socket`."""
    import select
    import selectors

    class Lacking(socket.socket):
        def __getattribute__(self, name):
            if name in names:
                raise AttributeError(name)
            return super().__getattribute__(name)

    socket.socket = Lacking
    for name in names:
        for module in (select, selectors):
            vars(module).pop(name, None)
    selectors.DefaultSelector = getattr(selectors, "PollSelector", selectors.SelectSelector)

    with pyucp.Context(CONFIG) as context:
        a, b = context.create_worker(), context.create_worker()
        endpoint, sizes = a.connect(b.address), [0, 64, 20_000, 150_000, 2**24] * 2
        buffers = [bytearray(size) for size in sizes]
        requests = [b.tag_recv(buffer, 1) for buffer in buffers]
        pyucp.wait_all(requests + [endpoint.tag_send(pattern(size), 1) for size in sizes], TIMEOUT)
        say(buffers == [pattern(size) for size in sizes])
        receive, cpu = b.tag_recv(bytearray(), 2), time.process_time()
        try:
            receive.wait(0.3)
        except TimeoutError:
            say(time.process_time() - cpu)
        receive.cancel()


def stop_reading():
    worker = pyucp.Context().create_worker()
    listener = worker.listen("0.0.0.0", on_request=lambda request: request.accept())  # in a namespace of the test's
    say([worker.address.hex(), psutil.net_if_addrs()["wlan0"][0].address, listener.port])
    pyucp.wait_all([worker.tag_recv(bytearray(), 0) for _ in range(4)], TIMEOUT)
    worker.flush().wait(TIMEOUT)
    say("connected")
    hear()


def watch_peers():
    """Says how a wait on each of two peers stands, some time after all those on the first have ended."""
    worker, peers = pyucp.Context({"RNDV_THRESH": "inf"}).create_worker(), []
    for address, *listener in hear():
        targets = {"": bytes.fromhex(address), ", by listener": tuple(listener)}
        peers.append({use + way: worker.connect(targets[way]) for way in targets for use in ("idle", "sending")})
    endpoints = [endpoint for peer in peers for endpoint in peer.values()]
    pyucp.wait_all([endpoint.tag_send(b"", 0, sync=True) for endpoint in endpoints], TIMEOUT)
    say("connected")
    hear()
    large = bytes(2**24)
    silent, slow = (
        {
            name: each.stream_recv(bytearray(1)) if "idle" in name else each.tag_send(large, 1)
            for name, each in peer.items()
        }
        for peer in peers
    )
    progress_until(lambda: all(request.done for request in silent.values()), worker)
    with contextlib.suppress(TimeoutError):
        pyucp.wait_any(slow.values(), 1)
    say([{name: request.status.name for name, request in peer.items()} for peer in (silent, slow)])
