"""Parsers for the kinds of option that several commands take."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from pyucp.base.errors import InvalidParam

if TYPE_CHECKING:
    from pyucp.transports.cm import HostPort


def host_port(ctx: click.Context, param: click.Parameter, text: str | None) -> HostPort | None:
    """Parse HOST:PORT, as a click callback."""
    if text is None:
        return None
    # The import is here because it loads the transports, which would slow the start of `pyucp run`.
    from pyucp.core.targets import parse_target

    try:
        return parse_target(text)
    except InvalidParam:
        raise click.BadParameter(
            f"{text!r} is not HOST:PORT with a port from 1 to 65535, such as 192.168.1.20:29500"
        ) from None
