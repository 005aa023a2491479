"""This program is the first code in a rank's process. `python runner.py PIPE SCRIPT ARGS` acts as `python SCRIPT ARGS`.

It exists because Python hides the status of `sys.exit` from exit handlers. A World that was left open is closed by such
a handler, and must wait for the other ranks only if the script succeeded. So this program records a `SystemExit` in
`sys.last_value`, where Python records any other uncaught exception.

PIPE is the descriptor on which the launcher says that its watchdog knows of this process. The script must not start
sooner, since nothing would stop it if the launcher were killed.

This file imports nothing of pyucp, so that the script starts with as little loaded as possible.
"""

import builtins
import os
import sys
import types
from importlib.machinery import SourceFileLoader

NO_START_PIPE = -1

RANK_PID = "_PYUCP_RANK_PID"
"""This variable holds the id of the rank's process, so that its children know that they are not the rank."""


def main(start_pipe: int) -> None:
    """Wait for the launcher's word on `start_pipe`, and then run the script in `sys.argv` as `__main__`."""
    if start_pipe != NO_START_PIPE:
        if not os.read(start_pipe, 1):
            sys.exit(1)
        os.close(start_pipe)
    os.environ[RANK_PID] = str(os.getpid())
    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    # runpy would take the script's module out of sys.modules again while its threads and exit handlers need it.
    loader = SourceFileLoader("__main__", path)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    try:
        exec(compile(loader.get_data(path), path, "exec"), vars(module))
    except SystemExit as request:
        sys.last_value = request
        raise
    except Exception as exception:
        sys.last_value = exception
        # The traceback is shown without this function's frame, as `python SCRIPT` would show it.
        from_script = exception.__traceback__.tb_next if exception.__traceback__ else None
        sys.excepthook(type(exception), exception.with_traceback(from_script), from_script)
        sys.exit(1)


if __name__ == "__main__":
    main(start_pipe=int(sys.argv.pop(1)))
