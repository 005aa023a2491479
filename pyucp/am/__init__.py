"""An active message is a header and data, delivered to the handler that the receiver has set for an id (`ucp_am.c`).

These are the user's active messages. What a transport carries, which UCT also calls active messages, we call frames.
No receive is posted and nothing is matched. The sender chooses one of three shapes, by the size of header and data:

    eager, one frame    AM_SINGLE(id, data, header) -->                 the handler is given the data
    eager, fragments    AM_FIRST(id, data, header, total length) -->
                        AM_MIDDLE(offset, data) --> ...                 the handler is given the data once it is whole
    rendezvous          RTS(id, size, header) -->                       the handler is given the header and the length
                            <-- RTR or ATS, as in `pyucp.rndv`          when it calls `recv`
                            <-- ATS                                     when it calls `decline`, or drops the message

An eager send completes when the lanes have finished with its buffer, whether or not the peer has a handler. A
rendezvous send waits for the receiver's answer, and fails if there is no handler. If the sender asks for a reply, the
message carries the receiver's id for the link, from which `ActiveMessage.reply_ep` finds the endpoint to answer on.

A handler never runs inside a transport's callback. The receiver copies the frame into an `ActiveMessage`, and defers
the call until the stack is at rest, so a handler may send and receive freely. It may also keep the message. A message
that is kept unread counts against its sender's share of the budget (`proto/flow/`), so a slow consumer slows the sender
down and does not run out of memory.

Reading order:

1. `wire.py` has the frames.
2. `send.py` has the send request and its protocols.
3. `receiver.py` turns frames into messages.
4. `message.py` is what the handler is given, and receives or declines the data of a rendezvous.
"""
