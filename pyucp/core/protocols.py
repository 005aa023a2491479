"""Every protocol. The order is libucp's, and breaks ties in selection."""

from typing import Final

from pyucp.proto.protocol import Protocol
from pyucp.rndv import am, ats
from pyucp.tag import send

PROTOCOLS: Final[tuple[type[Protocol], ...]] = (
    send.EagerMultiBcopy,
    send.EagerSync,
    send.EagerMultiZcopy,
    send.EagerShort,
    send.EagerSingleBcopy,
    send.EagerSingleZcopy,
    send.TagRendezvous,
    am.SendDataBcopy,
    am.SendDataZcopy,
    ats.AcknowledgeOnly,
    am.AskForData,
)
