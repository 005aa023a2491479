from pyucp.testing import check_transport
from pyucp.transports.verbs import VerbsTransport
from tests.verbs.device.support import DEVICE


def test_it_keeps_the_contract_of_a_transport():
    report = check_transport(VerbsTransport, {"NET_DEVICES": DEVICE}, timeout=60)
    inapplicable = {name.split(": ")[1] for name, verdict in report.items() if verdict != "passed"}
    assert inapplicable >= {"borrowed_buffers", "placement", "mapping", "absent_peer"}
    assert not inapplicable & {"channel_to_channel", "put", "get", "protection", "lost_peer", "sleeping_and_waking"}
