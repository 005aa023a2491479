"""Wireup: how two workers that know nothing of each other come to share a link (`ucp/wireup`).

A link needs two things before every protocol can run on it. It needs *lanes*: each is one of our interfaces, connected
to one of the peer's. And it needs the *remote id*, the peer's id for its own end of the link, because a frame that
wants an answer, such as an RTS, must name the link on which the answer is to be sent. Wireup supplies both, by
messages that travel as ordinary frames. Each link has a `Wiring` object, of one of two kinds.

**By worker address.** The users swap addresses by some means of their own, as MPI does through its launcher. An address
lists a worker's interfaces, with their costs and capabilities. The connecting side pairs those with its own, scores the
pairs, and chooses lanes. Most lanes work at once, so no wireup message is sent until a protocol needs the remote id.
There is no accept: a worker that gets a REQUEST makes its end of the link unasked, and gives that end to its user if
the user ever connects back. Such a link outlives the user's endpoint for as long as the peer may send to it.

**By socket address.** A client dials a listener through a connection manager. The two swap private data, which has
their ids and one channel each, so the link has one lane. Both sides take part in the disconnect.

Nothing here does I/O. Transports carry the frames, and the driver keeps the timers. docs/states/wireup.md draws the
transition tables. A good order in which to read the files is:

1. `wire.py` has the wireup message, and `dispatch.py` is where a worker's connects and wireup messages come in.
2. `address.py`, with `attributes.py` and `float8.py`, is the format of an address. `identity.py` fills in our own.
3. `pairs.py`, `scores.py` and `lanes.py` choose the lanes.
4. `wiring.py` connects a link by worker address, with the help of `owners.py` and `keepalive.py`.
5. `matching.py` and `numbering.py` decide which of our endpoints belongs with which of the peer's.
6. `sockaddr.py`, `client.py`, `server.py` and `private_data.py` connect and disconnect by socket address.
7. `release.py` ends a link that neither side uses. It is pyucp's own addition to the protocol.
"""
