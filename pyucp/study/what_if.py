"""Helpers that `why_protocol` and `why_lanes` share: finding an endpoint's lanes, and changing its settings."""

from collections.abc import Mapping
from typing import Final

from pyucp.base.errors import InvalidParam
from pyucp.config.settings import VARIABLES, Assignment, Settings
from pyucp.core.endpoint import Endpoint
from pyucp.proto.lane import LinkConfig
from pyucp.proto.link import Link

Change = dict[str, str]
"""Variables and their values, as `Context` takes them."""

_UNITS: Final = ((1.0, "s"), (1e-3, "ms"), (1e-6, "us"))
_FIELDS: Final = {variable: field for field, variable in VARIABLES.items()}


def wired(endpoint: Endpoint) -> tuple[Link, LinkConfig]:
    """Return an endpoint's link and lane configuration, or raise an error that says why it has no lanes."""
    if not isinstance(endpoint, Endpoint):
        raise TypeError(f"expected an Endpoint, not {type(endpoint).__name__}")
    link = endpoint._link
    if link.config is None:
        cause = "wait for its ready()" if link.error is None else link.error
        raise InvalidParam(f"the endpoint to {link.peer} has no lanes: {cause}")
    return link, link.config


def amended(settings: Settings, change: Mapping[str, str]) -> Settings:
    """Return a copy of `settings` with the variables in `change` set."""
    assignments = {_FIELDS[name]: Assignment(name, text, "a what-if") for name, text in change.items()}
    return Settings.parse({**settings._assignments, **assignments})


def cost_text(seconds: float) -> str:
    """Format a time with four significant figures, since the costs of two candidates may be close."""
    scale, unit = next(((scale, unit) for scale, unit in _UNITS if seconds >= scale), (1e-9, "ns"))
    return f"{seconds / scale:.4g} {unit}"


def as_words(change: Mapping[str, str]) -> str:
    """Format a change as it would be typed before a command."""
    return " ".join(f"{name}={text}" for name, text in change.items())
