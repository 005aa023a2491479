"""This package is the program that runs in the subprocess, and calls libucp through ctypes.

It imports only the standard library and, by relative imports, itself. So it starts quickly, and nothing of pyucp can
affect what libucp is seen to do.

The main loop runs the parent's commands, makes progress on the one worker, and sends back replies and events. A command
is a function marked with `worker.command`, and most wrap one `ucp_*` call. The parent never sees a handle: it names
each object by a key, and the worker's tables refuse a key that is stale.

Read the modules in this order:

    main       the loop
    channel    the messages on the pipes; the parent uses this module too
    worker     the worker, its tables and its requests
    abi        the part of `ucp.h` that is called, as ctypes

The commands of each family are in `endpoint`, `sockaddr`, `tag`, `am`, `stream` and `rma`.
"""
