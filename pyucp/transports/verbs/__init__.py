"""The `rc_verbs` transport uses reliable connections on an InfiniBand or RoCE device (`uct/ib/rc/verbs`).

It speaks libucp's wire format, through pyverbs. Each channel is one RC queue pair. A queue pair can connect only to
another queue pair, so wireup first swaps their numbers over another transport, which is tcp.

A frame is copied into a registered slot and posted as one SEND, after a byte that holds its id and the credit bits. It
lands in a slot of the peer's shared receive queue, which serves all the peer's channels. Credits limit how many frames
a sender may have unread there. A put or a get is an RDMA WRITE or READ: a small one goes through a slot, and a large
one registers the user's buffer until it completes.

All of a worker's queue pairs report to one completion queue, which the driver polls in every round. To sleep, the
worker arms that queue and watches the descriptor of its completion channel.

A device does not announce that a peer has gone, so an idle channel posts an empty write in each keepalive interval. Two
pyucp workers also exchange notices, which libucp does not have, to confirm a flush and to announce a close.

Read the modules in this order:

    transport       which ports can be used, and their costs
    wire            addresses, keys and the header byte
    interface       polling the completion queue, sleeping and keepalive
    channel         one queue pair: sends, puts, gets, flushes and failure
    credits         flow control
    queues          the verbs objects of one worker, and the slots
    domain          the protection domain, and registered memory
    ports, routes   choosing a GID and a partition, and whether a RoCE peer can be reached
    library, work_requests   loading pyverbs, and working round its releases
"""

from pyucp.transports.verbs.transport import VerbsTransport

__all__ = ["VerbsTransport"]
