"""What the tests run in other processes: python -m tests.verbs.device.programs NAME ARGUMENTS"""

import os
import resource
import sys
import time

import pyucp
from tests.verbs.device.support import SETTINGS, TIMEOUT

NOBODY = 65534


def greet_and_stall(address):
    worker = pyucp.Context(SETTINGS).create_worker()
    worker.connect(bytes.fromhex(address)).tag_send(worker.address, 1).wait(TIMEOUT)
    time.sleep(TIMEOUT)


def run_short_of_locked_memory():
    context = pyucp.Context({**SETTINGS, "RNDV_THRESH": "64k"})
    context.create_worker().close()  # imports what nobody may be unable to read
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 << 10, 6 << 20))
    if os.getuid() == 0:  # root has no limit
        os.setuid(NOBODY)
    try:
        context.create_worker()
    except pyucp.NoMemory as error:
        print("NoMemory:", error, flush=True)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (6 << 20, 6 << 20))  # enough for two workers, and little more
    a, b = context.create_worker(), context.create_worker()
    data, buffer = os.urandom(1 << 20), bytearray(1 << 20)
    pyucp.wait_all([b.tag_recv(buffer, 1), a.connect(b.address).tag_send(data, 1)], TIMEOUT)
    print("arrived" if buffer == data else "damaged")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
