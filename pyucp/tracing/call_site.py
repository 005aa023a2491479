"""The line of the user's program that called into pyucp."""

import os
import sys
from types import FrameType
from typing import Final

_PACKAGE: Final = os.path.dirname(os.path.dirname(__file__)) + os.sep


def call_site() -> str:
    """Such as "/home/me/ring.py:12". It reads no source and keeps no frame, so it is cheap enough for each request."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith((_PACKAGE, "<attrs ")):
            return f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"
