import sys
from ipaddress import ip_address

import pytest

from pyucp.transports.tcp import adapters


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it is psutil that answers")
def test_linux_says_what_psutil_says():
    assert adapters._ask_linux() == adapters._ask_psutil() != []


def test_an_adapter_is_found_by_its_address():
    assert adapters.adapter_with(ip_address("127.0.0.1").packed).up
    assert adapters.adapter_with(ip_address("0.0.0.1").packed) is None
