"""Prints the address of a real libucp worker, in hex. Takes the path of libucp, and runs in a process of its own."""

import ctypes
import struct
import sys

FIELD_FEATURES, FEATURE_TAG = 1, 1


def worker_address(path):
    ucp = ctypes.CDLL(path)
    context, worker, address, length = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_size_t()
    params = struct.pack("QQ", FIELD_FEATURES, FEATURE_TAG).ljust(256, b"\0")
    assert ucp.ucp_init_version(1, 12, params, None, ctypes.byref(context)) == 0
    assert ucp.ucp_worker_create(context, bytes(256), ctypes.byref(worker)) == 0
    assert ucp.ucp_worker_get_address(worker, ctypes.byref(address), ctypes.byref(length)) == 0
    packed = ctypes.string_at(address, length.value)
    ucp.ucp_worker_release_address(worker, address)
    ucp.ucp_worker_destroy(worker)
    ucp.ucp_cleanup(context)
    return packed


if __name__ == "__main__":
    print(worker_address(sys.argv[1]).hex())
