"""What this process holds, for the tests that look for leaks."""

import gc
import sys
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    descriptors: int
    mappings: int  # of shared memory
    objects: int  # Python's blocks of memory


def usage():
    gc.collect()
    process = psutil.Process()
    descriptors = process.num_handles() if sys.platform == "win32" else process.num_fds()
    maps = process.memory_maps(grouped=False) if sys.platform == "linux" else []
    return Usage(descriptors, sum("pyucp-" in each.path for each in maps), sys.getallocatedblocks())


def assert_no_leak(before, after, *, objects):
    assert (after.descriptors, after.mappings) == (before.descriptors, before.mappings)
    assert after.objects - before.objects < objects
