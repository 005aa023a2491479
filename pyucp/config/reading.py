"""Gathers the user's settings, and points out mistakes in them.

Each of these sources overrides those before it: the defaults, the `ucx.conf` files, the environment, and the
`config` argument.
"""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping

from pyucp.base.errors import ConfigError, ConfigWarning
from pyucp.config import conf_file
from pyucp.config.allowlist import AllowList
from pyucp.config.settings import VARIABLES, Assignment, Settings
from pyucp.config.ucx_names import SPELLINGS, TRANSPORT_ALIASES, TRANSPORT_NAMES, is_ucx_variable, ucx_variables

_PREFIXES = ("UCX_", "PYUCP_")
_FIELDS = {name: field for field, variable in VARIABLES.items() for name in SPELLINGS.get(variable, [variable])}
"""The field that each variable sets. Of the variables for one field, a later one beats an earlier one."""
_ARGUMENT = "the config argument"
_UCX_TRANSPORTS = TRANSPORT_NAMES | set(TRANSPORT_ALIASES)

# These variables look like settings, and must not be reported as mistakes.
_NOT_SETTINGS = frozenset(
    {"UCX_CONFIG_DIR", "UCX_PREFIX"}
    | {"UCX_DIR", "UCX_HOME", "UCX_ROOT", "UCX_VERSION"}  # Clusters' environment modules set these.
    | {"PYUCP_RANK", "PYUCP_SIZE", "PYUCP_LOCAL_SIZE", "PYUCP_COORDINATOR", "PYUCP_JOB"}  # `pyucp run` sets these.
)


def read_settings(overrides: Mapping[str, str] | None = None, *, isolated: bool = False) -> Settings:
    """The settings in effect. `overrides` has keys such as "TLS"; `isolated` leaves out files and environment."""
    assignments = [] if isolated else [*_from_files(), *_from_environment()]
    assignments += _from_overrides({} if overrides is None else overrides)
    strongest = {assignment.variable: assignment for assignment in assignments}
    given = [strongest[name] for name in _FIELDS if name in strongest]
    given.sort(key=lambda assignment: assignment.source == _ARGUMENT)
    settings = Settings.parse({_FIELDS[assignment.variable]: assignment for assignment in given}, _warn)
    if settings.warn_unused_env_vars:
        for name, assignment in strongest.items():
            if not _is_known(name):
                _warn(f"{name}, from {assignment.source}, is not a setting and has no effect.{_guess_variable(name)}")
    return settings


def warn_unknown(settings: Settings, field: str, available: Iterable[str]) -> None:
    """Warn of each item of a list setting, such as "tls", that stands for none of the available names."""
    names = sorted(set(available))
    chosen: AllowList = getattr(settings, field)
    unknown = chosen.unknown(names)
    something_is_left = chosen.denies or len(unknown) < len(chosen.items)
    for item in unknown:
        bare = item.removeprefix("\\").removesuffix(":aux")
        if item.startswith("^"):
            problem = "is read as a name: a ^ goes first, once, and then excludes the whole list."
        elif item == "all":
            problem = "is read as a name: it means everything only when it stands alone."
        elif field == "tls" and bare in _UCX_TRANSPORTS:
            if something_is_left:  # A cluster's profile lists all that any of its machines may have.
                continue
            problem = "is known to UCX, but is not available here."
        elif field.endswith("_devices") and item in _UCX_TRANSPORTS:
            problem = "is a transport, not a device: it belongs in UCX_TLS."
        else:
            real = [*names, *_UCX_TRANSPORTS] if field == "tls" else names
            problem = f"matches nothing.{_guess(item, real)}"
        _warn(f"{settings.describe(field)}: {item!r} {problem} Available: {', '.join(names) or 'none'}.")


def _from_files() -> Iterator[Assignment]:
    """The assignments of every `ucx.conf`, weakest first."""
    user_paths = conf_file.user_paths()
    for path in (*conf_file.system_paths(), *user_paths):
        if not os.path.isfile(path):
            continue
        if path not in user_paths and not os.access(path, os.R_OK):  # libucp goes on without the file too.
            _warn(f"{path} has no effect, since this user may not read it.")
            continue
        conf = conf_file.read_conf_file(os.path.abspath(path))
        for warning in conf.warnings:
            _warn(warning)
        yield from conf.assignments
        # UCX's own file tunes its C code for each CPU in such sections, which is no news to the user.
        for assignment in conf.for_some_hardware if path in user_paths else ():
            if assignment.variable in _FIELDS:
                _warn(f"{assignment}, has no effect: pyucp passes over sections that are limited to some hardware.")


def _from_environment() -> Iterator[Assignment]:
    for name, text in os.environ.items():
        if name.startswith(_PREFIXES):
            yield Assignment(name, text, "the environment")


def _from_overrides(overrides: Mapping[str, object]) -> Iterator[Assignment]:
    """The assignments of the `config` argument. The program wrote these itself, so an unknown key is an error."""
    if not isinstance(overrides, Mapping):
        raise TypeError(f"config must be a mapping such as {{'TLS': 'tcp'}}, not {type(overrides).__name__}")
    for key, value in overrides.items():
        if not isinstance(key, str) or not isinstance(value, str | int | float):
            raise TypeError(f"config takes text for its keys and values, not {key!r}: {value!r}")
        prefix = "" if key.startswith(_PREFIXES) else "PYUCP_" if f"PYUCP_{key}" in _FIELDS else "UCX_"
        variable = prefix + key
        if variable not in _FIELDS and not is_ucx_variable(variable):
            guess = _guess_variable(key, with_prefix=not prefix)
            raise ConfigError(f"{key!r}, from the config argument, is not a setting.{guess}")
        text = ("y" if value else "n") if isinstance(value, bool) else str(value)
        yield Assignment(variable, text, _ARGUMENT)


def _is_known(name: str) -> bool:
    """Whether a variable means something to pyucp, to UCX or to the tools around them."""
    if name in _FIELDS or name in _NOT_SETTINGS:
        return True
    # In a file, OMPI_UCX_TLS is meant for a program that has its own prefix.
    return is_ucx_variable(re.sub(r"^\w+?_(?=UCX_)", "", name))


def _guess_variable(name: str, *, with_prefix: bool = True) -> str:
    """Suggest the variable that was meant, or give "". Prefixes are not compared, since they make any two alike."""
    variables = {_without_prefix(variable): variable for variable in (*ucx_variables(), *_FIELDS)}
    nearest = _nearest(_without_prefix(name.upper()), variables, cutoff=0.65)
    return f" Did you mean {variables[nearest] if with_prefix else nearest}?" if nearest else ""


def _guess(item: str, names: Iterable[str]) -> str:
    nearest = _nearest(item.strip().lower(), names, cutoff=0.6)
    return f" Did you mean {nearest!r}?" if nearest else ""


def _nearest(word: str, names: Iterable[str], cutoff: float) -> str | None:
    import difflib  # Only a program with a mistake in its settings pays for this import.

    return next(iter(difflib.get_close_matches(word, list(names), n=1, cutoff=cutoff)), None)


def _without_prefix(variable: str) -> str:
    return variable.partition("_")[2] if variable.startswith(_PREFIXES) else variable


def _warn(message: str) -> None:
    # The warning always comes from this line, so that Python shows each message once, however many contexts there are.
    warnings.warn(message, ConfigWarning, stacklevel=1)
