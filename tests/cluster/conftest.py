import contextlib

import pytest

from tests.cluster.lan import Lan


@pytest.fixture(scope="module")
def lan(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Lan(stack, tmp_path_factory.mktemp("hosts"))
