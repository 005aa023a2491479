"""An asyncio echo server, with a task for each client, and its clients.

    python examples/echo.py -p 13337                    # the server, until Ctrl-C
    python examples/echo.py -p 13337 hello world        # a client for each word, all at once

Every request can be awaited. The worker lives on the event loop: there is no polling task and no thread.
"""

import argparse
import asyncio
import contextlib
import sys

import pyucp


async def serve(worker, host, port):
    with worker.listen(host, port) as listener:
        print(f"Listening on {listener.host} port {listener.port}", file=sys.stderr)
        async with asyncio.TaskGroup() as clients:
            while True:
                clients.create_task(echo(await listener.accept()))


async def echo(endpoint):
    buffer = memoryview(bytearray(1 << 20))
    try:
        while True:
            length = await endpoint.stream_recv(buffer)
            await endpoint.stream_send(buffer[:length])
    except pyucp.ConnectionReset:
        pass  # the client has closed, or died
    except pyucp.UcpError as error:
        print(f"Dropped a client: {error}", file=sys.stderr)
    finally:
        endpoint.close(force=True)


async def ask(worker, host, port, text):
    message = text.encode()
    reply = bytearray(len(message))
    endpoint = worker.connect((host, port))
    async with asyncio.timeout(30):
        await asyncio.gather(endpoint.stream_send(message), endpoint.stream_recv(reply, waitall=True))
        await endpoint.close()
    return reply.decode(errors="replace")


async def main(host, port, words):
    with pyucp.Context() as context:
        worker = context.create_worker()
        if words:
            print(*await asyncio.gather(*(ask(worker, host, port, word) for word in words)))
        else:
            await serve(worker, host, port)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", help="what to send; with none, be the server")
    parser.add_argument("--host", default="127.0.0.1", help="the server's address")
    parser.add_argument("-p", dest="port", type=int, default=13337, help="the server's port; with 0 it picks one")
    try:
        with contextlib.suppress(KeyboardInterrupt):
            asyncio.run(main(**vars(parser.parse_args())))
    except (pyucp.UcpError, TimeoutError) as error:
        sys.exit(f"error: {str(error) or 'the server did not answer in time'}")
