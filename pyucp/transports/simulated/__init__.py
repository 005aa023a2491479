"""A network that exists only in memory, on a virtual clock. `pyucp.testing.Simulation` is its public face.

choices     the one source of every decision
scheduler   the clock, and what happens next
devices     what a user says about a device
network     hosts, the paths between them, and what breaks them
transport   what a worker opens
interface   one device of one host
manager     listeners, and the sessions of their clients
connection  what is in flight between a channel and its target
channel     the sending end
regions     memory open to put and get
tag_list    receives that the device matches by itself
"""
