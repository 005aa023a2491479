"""Kinds of option that several commands take."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from pyucp.base.errors import InvalidParam

if TYPE_CHECKING:
    from pyucp.transports.cm import HostPort


def host_port(ctx: click.Context, param: click.Parameter, text: str | None) -> HostPort | None:
    if text is None:
        return None
    from pyucp.core.targets import parse_target  # it loads the transports, which `pyucp run` puts off

    try:
        return parse_target(text)
    except InvalidParam:
        raise click.BadParameter(
            f"{text!r} is not HOST:PORT with a port from 1 to 65535, such as 192.168.1.20:29500"
        ) from None
