"""What every layer stands on: the small, general pieces for which libucp turns to its `ucs` library.

Nothing here imports from the rest of pyucp, or knows of a worker, a protocol or a transport.

An outcome has two forms. A `Status` is libucp's number, which crosses the wire and which a request keeps. A `UcpError`
is the exception that a program catches, and it carries a status too. A wire layout and a state machine are each
written down once, as data, so that the code, the tools, the tests and the manual cannot disagree about them.

Reading order:

1. `status.py` and `errors.py` say how an operation ends.
2. `header.py` defines the layout of a frame's header, and `states.py` a table of state transitions.
3. `linear.py` has the cost lines by which a protocol is selected.
4. `ranges.py` finds the mapped regions that hold an address.
5. `capacity.py` measures the memory and descriptors from which the `auto` limits are worked out.
6. `exports.py`, `launchers.py` and `version.py` are what `import pyucp` itself needs.
"""
