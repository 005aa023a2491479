"""Kinds of option that several commands take."""

import click

from pyucp.base.errors import InvalidParam
from pyucp.core.targets import parse_target
from pyucp.transports.cm import HostPort


def host_port(ctx: click.Context, param: click.Parameter, text: str | None) -> HostPort | None:
    try:
        return None if text is None else parse_target(text)
    except InvalidParam:
        raise click.BadParameter(
            f"{text!r} is not HOST:PORT with a port from 1 to 65535, such as 192.168.1.20:29500"
        ) from None
