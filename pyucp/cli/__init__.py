"""The `pyucp` command. Each subcommand is a module here, holding a click command of the same name."""

import pkgutil
import warnings
from typing import Any, Final, TextIO

import click

from pyucp.base.errors import ConfigWarning, UcpError
from pyucp.base.version import __version__

COMMANDS: Final = {
    "decode": "pyucp.cli.decode:decode",
    "doctor": "pyucp.cli.doctor:doctor",
    "info": "pyucp.cli.info:info",
    "perftest": "pyucp.cli.perftest:perftest",
    "run": "pyucp.cli.run:run",
    "trace": "pyucp.cli.trace:trace",
}


class Commands(click.Group):
    """Imports only the command that was asked for, and reports pyucp's errors and warnings in one line each."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(COMMANDS[cmd_name])
        return command

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            _show_config_warnings_plainly()
            try:
                return super().invoke(ctx)
            except UcpError as error:
                raise click.ClickException(str(error)) from error


def _show_config_warnings_plainly() -> None:
    """A slip in the settings is the user's, so the line of source that noticed it would only distract."""
    show_other = warnings.showwarning

    def show(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        if issubclass(category, ConfigWarning):
            click.echo(f"Warning: {message}", err=True)
        else:
            show_other(message, category, filename, lineno, file, line)

    warnings.showwarning = show


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="pyucp %(version)s")
def main() -> None:
    """UCX's UCP protocol stack in pure Python."""
