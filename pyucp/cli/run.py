"""`pyucp run`: a job on this machine."""

import warnings

import click

from pyucp.base.config import read_settings
from pyucp.base.errors import ConfigWarning
from pyucp.cluster.launcher import launch

MAX_RANKS = 4096
"""More interpreters than one machine can serve: a larger count is a slip, and would exhaust its memory."""


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-n", "--ranks", type=int, required=True, metavar="N", help="How many ranks to start.")
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def run(ctx: click.Context, ranks: int, script: str, args: tuple[str, ...]) -> None:
    """Run a Python script as N ranks on this machine.

    In SCRIPT, pyucp.cluster.join() gives each rank its World. ARGS reach every rank as typed.
    If one rank fails, all are stopped, and its exit status becomes this command's.
    """
    if not 1 <= ranks <= MAX_RANKS:
        raise click.UsageError(f"-n is {ranks}, but a job has 1 to {MAX_RANKS} ranks")
    failure = launch(script, args, ranks, python_options=_check_settings())
    if failure is not None:
        click.echo(f"pyucp run: {failure.reason}; the job was stopped", err=True)
        ctx.exit(failure.status)


def _check_settings() -> list[str]:
    """Report a slip in the settings once, here. Returns the options that keep each rank from repeating it."""
    with warnings.catch_warnings(record=True, action="always", category=ConfigWarning) as slips:
        read_settings()
    for slip in slips:
        warnings.showwarning(slip.message, slip.category, slip.filename, slip.lineno)
    # -W matches the start of a message, and has no way to quote a colon.
    return [f"-Wignore:{str(slip.message).partition(':')[0]}" for slip in slips]
