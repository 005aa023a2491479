"""One rendezvous on the simulated device: the README's diagram."""

from pyucp.study import Trace
from pyucp.testing import Simulation

sim = Simulation(schedule={})
alice, bob = sim.create_worker(name="alice"), sim.create_worker(name="bob")
alice.connect(bob.address).tag_send(bytes(1_000_000), tag=7)
sim.run()
bob.tag_recv(bytearray(1_000_000), tag=7).wait()

trace = Trace(sim.events)
print(trace.text())
