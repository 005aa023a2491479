"""A put, an atomic and a get, on a device that can do none of them itself."""

from pyucp.study import Trace
from pyucp.testing import Simulation

sim = Simulation(schedule={})
alice, bob = sim.create_worker(name="alice"), sim.create_worker(name="bob")
memory = sim.mem_map(8)
endpoint = alice.connect(bob.address)
key = endpoint.unpack_rkey(memory.pack_rkey())

endpoint.put((40).to_bytes(8, "little"), memory.address, key).wait()  # the buffer is free; bob may have seen nothing
endpoint.flush().wait()  # now it is in bob's memory
assert endpoint.atomic("add", 2, memory.address, key).wait() == 40

result = bytearray(8)
endpoint.get(result, memory.address, key).wait()
assert int.from_bytes(result, "little") == 42

trace = Trace(sim.events)
print(trace.text())
