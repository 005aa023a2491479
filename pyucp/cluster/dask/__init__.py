"""This package is Dask's backend for `pyucp://` addresses. Dask finds it by an entry point, and pyucp never imports it.

Dask expects a `Comm` to act like a TCP stream of whole messages: ordered, with writes that return before the peer
reads, and with a close that delivers what was written. Dask serializes each message into a list of *frames*, which are
buffers, and have nothing to do with the frames of pyucp's transports.

Each `Comm` is one UCP endpoint, made through a listener by host and port. A message starts with an eager active
message, which holds the small frames and the lengths of the large ones. Each large frame follows as a tagged message,
so it can go by rendezvous into memory of its own. All the endpoints of one asyncio event loop share one worker, which
that loop drives.

The package uses no World and no coordinator, since Dask's scheduler knows where its workers are.

Reading order:

    backend.py       addresses, connecting and listening
    comm.py          Dask's `Comm`, which turns messages into frames
    pipe.py          lists of frames over one endpoint, with flow control and closing
    loop_worker.py   the worker that the pipes of an event loop share
"""
