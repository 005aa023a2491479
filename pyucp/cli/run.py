"""`pyucp run`: a job on this machine."""

import warnings

import click

from pyucp.base.config import read_settings
from pyucp.base.errors import ConfigWarning
from pyucp.cluster.launcher import launch

MAX_RANKS = 4096
"""More interpreters than one machine can serve: a larger count is a slip, and would exhaust its memory."""


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n", "--ranks", type=click.IntRange(1, MAX_RANKS), required=True, metavar="N", help="How many ranks to start."
)
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def run(ctx: click.Context, ranks: int, script: str, args: tuple[str, ...]) -> None:
    """Run a Python script as N ranks on this machine.

    In SCRIPT, pyucp.cluster.join() gives each rank its World. ARGS reach every rank as typed.
    If one rank fails, all are stopped, and its exit status becomes this command's.
    """
    # A bad setting is one message here, not a traceback from each rank. Warnings are left to the ranks.
    with warnings.catch_warnings(action="ignore", category=ConfigWarning):
        read_settings()
    failure = launch(script, args, ranks)
    if failure is not None:
        click.echo(f"pyucp run: {failure.reason}; the job was stopped", err=True)
        ctx.exit(failure.status)
