"""A flush that the stack makes for its own ends, before it gives up a link or a worker."""

from pyucp.base.errors import UcpError
from pyucp.proto.flush import Flush


class Confirmation(Flush):
    """The user never sees it. So it takes no error from a link that fails: that is left for the user to hear of."""

    __slots__ = ()

    internal = True

    def abort(self, error: UcpError) -> None:
        self._end()
