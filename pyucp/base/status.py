"""The values of `ucs_status_t`. They cross the wire, so the numbers are libucp's."""

import enum
from typing import Final


class Status(enum.IntEnum):
    """How an operation ended, or `INPROGRESS` while it has not."""

    OK = 0
    INPROGRESS = 1
    NO_MESSAGE = -1
    NO_RESOURCE = -2
    IO_ERROR = -3
    NO_MEMORY = -4
    INVALID_PARAM = -5
    UNREACHABLE = -6
    INVALID_ADDR = -7
    NOT_IMPLEMENTED = -8
    MESSAGE_TRUNCATED = -9
    NO_PROGRESS = -10
    BUFFER_TOO_SMALL = -11
    NO_ELEM = -12
    SOME_CONNECTS_FAILED = -13
    NO_DEVICE = -14
    BUSY = -15
    CANCELED = -16
    SHMEM_SEGMENT = -17
    ALREADY_EXISTS = -18
    OUT_OF_RANGE = -19
    TIMED_OUT = -20
    EXCEEDS_LIMIT = -21
    UNSUPPORTED = -22
    REJECTED = -23
    NOT_CONNECTED = -24
    CONNECTION_RESET = -25
    ENDPOINT_TIMEOUT = -80


# Every message tests these, and a global is several times cheaper to read than an enum member.
OK: Final = Status.OK
INPROGRESS: Final = Status.INPROGRESS
NO_RESOURCE: Final = Status.NO_RESOURCE
