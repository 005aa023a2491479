"""For tests that count descriptors after a close that left bytes undelivered."""

import threading

from pyucp.transports.tcp import closing
from tests.support import TIMEOUT


def wait_for_closing_sockets():
    """A socket lingers in a thread until its peer has taken those bytes, or has closed too."""
    for thread in threading.enumerate():
        if thread.name == closing.THREAD_NAME:
            thread.join(TIMEOUT)
