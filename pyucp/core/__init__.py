"""The objects that a program holds: context, worker, endpoint, listener and mapped memory (`ucp/core`).

A `Context` reads the settings and finds the devices. It makes workers, and maps memory for their peers to reach. A
`Worker` is what peers address: it opens an interface on each device, has the queues of tag matching, and moves only
when a thread calls it. An `Endpoint` is the program's handle on one peer, and has the calls that send.

These classes hold no protocol logic. A call checks its arguments, hands the operation to the package that knows it
(`tag`, `am`, `stream`, `rma` or `wireup`), and returns a request. Two objects below them do the work, and appear in
nearly every file: the *engine* (`proto/engine.py`) has the worker's links and routes the frames that arrive, and the
*driver* (`drivers/driver.py`) supplies time, polling and sleep. A *link* is the state of one connection. It is apart
from the endpoint because a peer can open one unasked, and because it may outlive the program's handle.

A public call usually begins with `_check_open`, which takes the worker over for the calling thread. If it may have
finished a request, it ends with `driver.settle`, which runs the callbacks that were put off while the stack was at
work. Names with a leading underscore are private to pyucp and not to one class, so the files here use each other's.

In C a program must close what it opens. A Python program often does not, and must still lose no data. So a good part
of this package deals with the ways in which a worker can end: a close, the exit, a garbage collection, and a fork.

Read in this order:

1. `context.py`, `worker.py` with `worker_base.py`, and `endpoint.py` have the calls of every program.
2. `message.py` has the result of a probe, `memory.py` has mapped memory, and `listener.py` with `targets.py` has
   client and server. `promise.py` lets a higher layer make requests of its own.
3. `protocols.py` lists the protocols. `explain.py` and `tables.py` print what was chosen among them.
4. `threads.py` adds the lock of `thread_mode="multi"`.
5. `shutdown.py` closes workers in good order. `exit.py`, `collection.py` and `forks.py` cover the other endings.
   `watches.py` calls the `on_error` of an endpoint that the program has dropped.
"""
