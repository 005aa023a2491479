"""An endpoint to libucp that is dropped with no close: it delivers, and is released if libucp never learnt its id."""

from tests.interop.peers import SINGLE, TIMEOUT, noise


def test_a_dropped_endpoint_that_never_wired_up_delivers_and_is_released(pair):
    for _ in range(3):
        pair.worker.connect(pair.peer.address).tag_send(noise(1000), 1).wait(TIMEOUT)
    pair.until(lambda: not pair.worker._engine.links.values())
    for _ in range(3):
        assert pair.wait(pair.peer.tag_probe(1, remove=True).recv()).data == noise(1000)


def test_libucp_can_still_send_on_its_end_of_a_dropped_endpoint_that_has_wired_up(pair):
    pair.to_libucp(pair.worker.connect(pair.peer.address), SINGLE, sync=True)
    pair.run_for(0.02)
    pair.to_pyucp(pair.connect_theirs(), SINGLE, sync=True)
    assert pair.errors == []
