"""Two senders race for a wildcard receive, and the wrong one wins."""

from pyucp.study import Trace
from pyucp.testing import Simulation

sim = Simulation(schedule={})  # a calm network
alice, bob, carol = (sim.create_worker(name=name) for name in ("alice", "bob", "carol"))
from_alice, from_carol = alice.connect(bob.address), carol.connect(bob.address)

anything = bob.tag_recv(bytearray(8), tag=0, mask=0)
from_alice.tag_send(b"first", tag=1)
from_carol.tag_send(b"second", tag=2)
sim.run()

exact = bob.tag_recv(bytearray(8), tag=1)
sim.run()
assert anything.result().sender_tag == 1
assert not exact.done

trace = Trace(sim.events)
print(trace.text())
