from ipaddress import ip_address

from pyucp.transports.tcp import adapters


def test_an_adapter_is_found_by_its_address():
    assert adapters.adapter_with(ip_address("127.0.0.1").packed).up
    assert adapters.adapter_with(ip_address("0.0.0.1").packed) is None
