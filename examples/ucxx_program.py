"""An ordinary ucxx program, which knows nothing of pyucp. `ucxx_peer.py` can be either of its sides.

    python examples/ucxx_program.py               # the server, for one client. ucxx listens on every interface
    python examples/ucxx_program.py 127.0.0.1     # the client

The client sends a name and an array, and the server sends back the array's running sum.
It needs the `ucxx-cu12` package, but no GPU.
"""

import asyncio
import sys

import numpy as np
import ucxx

PORT, LENGTH, ANSWER = 13337, 1 << 18, 1


async def server():
    served = asyncio.Event()

    async def serve(endpoint):
        name, numbers = await endpoint.recv_obj(), np.empty(LENGTH, np.int64)
        await endpoint.recv(numbers)
        await endpoint.send(numbers.cumsum(), tag=ANSWER)
        print(f"ucxx served {bytes(name).decode()}")
        while not endpoint.closed:  # to return aborts the endpoint, and the answer may still be on its way
            await asyncio.sleep(0.01)
        served.set()

    listener = ucxx.create_listener(serve, PORT)
    await served.wait()
    while listener.active_clients:
        await asyncio.sleep(0.01)
    listener.close()


async def client(host):
    endpoint, sums = await ucxx.create_endpoint(host, PORT), np.empty(LENGTH, np.int64)
    await endpoint.send_obj(b"ucxx")
    await endpoint.send(np.arange(LENGTH, dtype=np.int64))
    await endpoint.recv(sums, tag=ANSWER)
    print(f"ucxx got sums up to {sums[-1]}")
    await endpoint.close()


if __name__ == "__main__":
    asyncio.run(client(sys.argv[1]) if sys.argv[1:] else server())
