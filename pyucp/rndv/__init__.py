"""A rendezvous sends a large message in two steps: its size first, and its data once the receiver has a buffer for it.

The receiver so holds no copy of an unexpected message, and the data can go straight from one user's buffer to the
other's. Tagged and active messages use it; streams and RMA do not. There are three choices, and each is a look-up in a
protocol table (`proto/select.py`) that gives the cheapest protocol for the message's size, datatype and lanes.

1. The SENDER chooses rendezvous in place of eager, and sends an RTS (ready to send). If one of its lanes lets the peer
   read memory, it registers its buffer, and the RTS carries the address and the rkey. The send then waits.
2. The RECEIVER keeps the RTS until a receive matches it, and then chooses the scheme, from its RNDV_RECV table. The
   lanes that the RTS's rkey opens decide which schemes can serve. Either it reads the data itself and sends an ATS
   (ack to send), or it asks for the data with an RTR (ready to receive), which may carry its own address and rkey.
3. After an RTR the SENDER chooses, from its RNDV_SEND table, between a put followed by an ATP (ack to put) and DATA
   frames. It can put only if the RTR has an rkey.

Cost alone does not decide step 1. To spare the receiver's memory, a rendezvous is forced from 512 KiB, or where eager
has long frames, from just above those (about 2 MiB over tcp). `UCX_RNDV_THRESH` overrides step 1, and `UCX_RNDV_SCHEME`
steps 2 and 3. By default 4 MiB go like this:

    get_zcopy: shared memory with cma     put_zcopy: tcp, which has no get      am: shared memory without cma
    sender                  receiver      sender                  receiver      sender                  receiver
      |-- RTS(address, rkey) -->|           |-- RTS ----------------->|           |-- RTS ----------------->|
      |            a receive matches        |            a receive matches        |            a receive matches
      |<======= get ============|           |<-- RTR(address, rkey) --|           |<-- RTR -----------------|
      |<-- ATS -----------------|           |======== put ===========>|           |-- DATA, DATA, ... ----->|
      |                         |           |-- ATP ----------------->|           |                         |

    scheme      the send completes when                          the receive completes when
    get_zcopy   the ATS arrives                                  the get is done, and the lane has taken the ATS
    put_zcopy   the lane has taken the ATP, and has finished     the ATP arrives
                with the buffer (tcp: all is in the socket)
    am          the lane has finished with the last DATA frame   the last byte arrives

No ATS follows a put or DATA frames, so in those two schemes the send may complete before the receiver has the data.
Frames travel on the link's `am` lane, which is posix or tcp here. The get is `process_vm_readv` on the cma lane, and
needs no progress by the sender. If the system would not let the sender be read, the RTS has no rkey, and `am` is used.
The put of tcp is a run of bytes that the receiving transport reads from the socket straight into the buffer. It needs
only an address, so that RTR's rkey is an empty one. A receiver whose buffer is too short answers with an ATS alone.

Reading order:

1. `wire.py` has the five frames.
2. `sender.py` sends the RTS and handles the RTR and the ATS. `receiver.py` handles the RTS, DATA and the ATP.
3. `get.py`, `rtr.py`, `put.py` and `am.py` are the schemes above, and `schemes.py` is what they share.
4. `registration.py` decides on which lanes a buffer is opened to the peer, and for how long.
5. `ats.py` serves empty messages, and `rkey_ptr.py` a worker that sends to itself.
6. `pipeline.py`, `get_ppln.py` and `put_ppln.py` stage GPU memory through host memory.
"""
