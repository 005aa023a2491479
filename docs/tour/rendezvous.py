"""A small message and a large one, both sent before their receives are posted."""

from pyucp.study import Trace
from pyucp.testing import Simulation

sim = Simulation(schedule={}, config={"RNDV_THRESH": "1k"})
alice, bob = sim.create_worker(name="alice"), sim.create_worker(name="bob")
endpoint = alice.connect(bob.address)

small, large = endpoint.tag_send(bytes(8), tag=1), endpoint.tag_send(bytes(20_000), tag=2)
sim.run()
assert small.done
assert not large.done

bob.tag_recv(bytearray(8), tag=1).wait()
bob.tag_recv(bytearray(20_000), tag=2).wait()
assert large.done

trace = Trace(sim.events)
print(trace.text())
