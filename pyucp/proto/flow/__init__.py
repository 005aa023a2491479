"""Flow control: a sender that is ahead of its receiver's program is held back, so that memory stays bounded.

UCP itself has none. An eager send ends whether or not a receive is posted, and libucp keeps whatever comes. pyucp
gives each worker a *budget* for data that has arrived and that its program has yet to take, and keeps an *account*
of that data for each connection and each family (tags, active messages, streams).

A pyucp sender spends *credit*. It starts with a little, and asks for more when half is gone:

    sender                                       receiver
      eager frames, while credit lasts  ------>    charges what it must keep to the sender's account
      CREDIT_REQUEST                    ------>    waits until that account has room
                                        <------    CREDIT_GRANT

A send with no credit waits in its link's queue, and so do those behind it. For tags that alone would hang a correct
program, one that posts many sends and then waits at a barrier before the peer receives them. So when there is no room
for their data, the receiver still grants credit for RTS frames. The sender then announces each message as a
rendezvous, which keeps its place in the order of matching, and the receiver fetches it once a receive matches it or
there is room.

libucp knows nothing of credit. The receiver holds it back by pausing its connection, until the transport's own
buffers fill and its sends stop completing.

Read `budget.py` (the accounts), then `window.py` (the sender), `grants.py` (the receiver) and `pausing.py`.
"""
