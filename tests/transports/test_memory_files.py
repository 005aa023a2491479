"""Shared memory on a Python that was built without `os.memfd_create`, as conda-forge's are."""

import os

import pytest

from pyucp.transports.posix import linux
from tests.support import assert_reaches, connected
from tests.transports.shared_memory import needs

pytestmark = needs("posix")


@pytest.fixture(autouse=True)
def old_build(monkeypatch):
    import fcntl

    for module, prefixes in (os, ("memfd_create", "MFD_")), (fcntl, ("F_ADD_SEALS", "F_SEAL_")):
        for name in [name for name in vars(module) if name.startswith(prefixes)]:
            monkeypatch.delattr(module, name)


def test_shared_memory_still_serves(make_context):
    _, b, endpoint = connected(make_context, "posix,tcp")
    assert_reaches(endpoint, b)
    assert endpoint.transports[0] == "posix"


def test_a_file_is_still_sealed_and_kept_from_other_programs():
    with open(linux.create_memory_file("test", 4096), "r+b") as file:
        assert not os.get_inheritable(file.fileno())
        for size in 0, 8192:
            with pytest.raises(PermissionError):
                file.truncate(size)


def test_a_refusal_gives_the_systems_reason():
    with pytest.raises(OSError, match="Invalid argument"):
        linux.create_memory_file("long" * 100, 4096)
