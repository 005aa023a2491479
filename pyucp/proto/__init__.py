"""The machinery that every family of operations shares: requests, links, protocol selection and flow control.

UCP has many ways to carry out one operation. A tagged send may go as one frame, as many, or as a rendezvous. Each way
is a *protocol*. This package knows no protocol in particular. It chooses among those that `tag`, `am`, `stream`, `rndv`
and `rma` define, and runs the chosen one. It does no I/O and reads no clock but the driver's, so the same code runs
over a real transport and in the simulator.

A send goes like this:

1. The user's `Endpoint` stands on a `Link`, which has the *lanes* to one peer. The link has a *table* for each
   operation, which gives the cheapest protocol at each size. Tables are computed from the protocols' own cost
   estimates.
2. A small message whose protocol needs only one copied frame is sent *inline*: the protocol's `send_frame` is called at
   once, and the user gets a request that has usually ended already.
3. Any other send becomes a `Transfer`. It looks its protocol up, pays its flow-control credit, and has
   `Protocol.progress` hand frames to a lane. If the lane answers `NO_RESOURCE`, the transfer waits in the link's queue,
   and goes on when the lane reports room.
4. The transfer ends when the lanes are done with its buffer and every answer that it expects has come.

On the receiving side, each protocol has put handlers in the table of the worker's `Engine`. A transport calls the one
for each frame's id. A frame that answers one of ours names a link or a transfer by an id, which is looked
up and never trusted. When a request ends, its callbacks are only queued. The driver runs them once the stack has
returned, so that user code never runs in the middle of a protocol.

Reading order:

- `request.py`, `transfer.py` and `link.py`: what an operation is, and where it waits.
- `protocol.py`, `senders.py` and `inline.py`: what a protocol is, and the shapes that most have.
- `select.py`, `cost.py`, `profile.py`, `lane.py` and `rails.py`: how one is chosen.
- `engine.py` and `worker_state.py`, then `assembly.py`, `reassembly.py` and `inbound.py`: how frames are received.
- `flush.py`, `ledger.py` and `losses.py`: how a program learns that its data has arrived.
- `flow/`: how a fast sender is held back. `agreement.py`: how peers find their common plug-in protocols.
- `wait.py`, `as_completed.py` and `completions.py`: waits on many requests.
"""
