"""One endpoint made from a worker address, and one through a listener."""

from pyucp.study import Trace
from pyucp.testing import Simulation

sim = Simulation(schedule={})
alice, bob, carol = (sim.create_worker(name=name) for name in ("alice", "bob", "carol"))

by_address = alice.connect(bob.address)
bob.tag_recv(bytearray(8), tag=1)
by_address.tag_send(b"ack me", tag=1, sync=True).wait()  # the ack must name alice's link, so ids are swapped first

listener = bob.listen()
listener.accept()
carol.connect(("bob", listener.port)).ready().wait()
sim.run()

trace = Trace(sim.events)
print(trace.text())
