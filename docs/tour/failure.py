"""A sender dies in the middle of a rendezvous."""

import pyucp
from pyucp.study import Trace
from pyucp.testing import Simulation

sim = Simulation(schedule={}, config={"RNDV_THRESH": "1k"})
alice, bob = sim.create_worker(name="alice"), sim.create_worker(name="bob")
sim.before("RNDV_DATA", lambda: sim.crash(alice), nth=2)

matched, unmatched = bob.tag_recv(bytearray(20_000), tag=1), bob.tag_recv(bytearray(8), tag=2)
alice.connect(bob.address).tag_send(bytes(20_000), tag=1)
sim.run()
assert matched.status == pyucp.Status.CONNECTION_RESET
assert not unmatched.done  # it names no peer, so no peer's death ends it

trace = Trace(sim.events)
print(trace.text())
