"""A stream is an ordered run of bytes in each direction of an endpoint, with no message boundaries, as on a socket.

    sender                                           receiver
    stream_send  -- STREAM_DATA(link id, bytes) -->  the bytes go to the oldest waiting receive,
                 -- STREAM_DATA(link id, bytes) -->  or are copied into the link's queue

There is one kind of frame, and no rendezvous at any size. Every frame travels on the link's `am` lane, which keeps the
order, so none needs an offset. A frame names the receiver's own id for the link, because a stream belongs to one
endpoint where tags belong to the whole worker. So the first send may have to wait until wireup has learnt that id.

A send completes when the lane has finished with its buffer, and no frame acknowledges it. Unread bytes count against
the sender's share of the receiver's budget (`proto/flow/`). The sender spends credit on each frame, and not on the
whole send, so a send may be far longer than that share.

Receives are served in the order posted. One completes as soon as it has any whole elements, or with `waitall` when its
buffer is full. `stream_recv_data` takes queued bytes with no buffer, and `stream_poll` names the endpoints that have
some. Bytes that have come stay readable after the peer has gone, and only when they run out does a receive fail.

Reading order:

1. `wire.py` has the frame.
2. `send.py` has the two protocols, which differ only in whether the transport copies the payload.
3. `receiver.py` has the queues. Start from `Streams.on_data` and `Stream.post`.
"""
