"""`pyucp decode`: name the UCP messages in a packet capture, or the parts of a worker address or remote key."""

import contextlib
import io
import itertools
import json
import os
import pkgutil
import re
import sys
from collections import deque
from collections.abc import Iterator

import click

from pyucp.core.protocols import checked_plug_ins
from pyucp.proto.protocol import SomeProtocol
from pyucp.study.capture import output
from pyucp.study.capture.addresses import Facts, address_facts, fact_lines, key_facts, parse_address
from pyucp.study.capture.decoder import Decoder
from pyucp.tracing.trace_file import SUFFIX

# Output is written this many lines at a time.
_BATCH = 512

_PlugIns = tuple[type[SomeProtocol], ...]


def _hex(context: click.Context, option: click.Parameter, text: str | None) -> bytes | None:
    """Parse an option's hex digits, ignoring any 0x, spaces, colons and commas."""
    if text is None:
        return None
    digits = re.sub(r"0[xX]|[\s:,]", "", text)
    if stray := re.search(r"[^0-9a-fA-F]", digits):
        raise click.BadParameter(f"{stray[0]!r} is not a hex digit; give the bytes as `.hex()` prints them")
    if len(digits) % 2:
        raise click.BadParameter(f"{len(digits)} hex digits are not a whole number of bytes")
    return bytes.fromhex(digits)


def _protocols(context: click.Context, option: click.Parameter, names: tuple[str, ...]) -> _PlugIns:
    """Import the plug-in protocols that an option names."""
    try:
        return checked_plug_ins([pkgutil.resolve_name(name) for name in names])
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise click.BadParameter(str(error)) from None


@click.command(no_args_is_help=True)
@click.argument("capture", required=False, type=click.Path(exists=True, dir_okay=False, allow_dash=True))
@click.option("--address", callback=_hex, metavar="HEX", help="Decode a worker address, in place of a capture.")
@click.option("--rkey", callback=_hex, metavar="HEX", help="Decode a packed remote key, in place of a capture.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON: of a capture, an object on each line.")
@click.option("--summary", is_flag=True, help="Print only the counts.")
@click.option("--trace", type=click.Path(dir_okay=False), help="Write a trace for `pyucp trace`, and print the counts.")
@click.option(
    "--protocol",
    "protocols",
    multiple=True,
    callback=_protocols,
    metavar="MODULE:CLASS",
    help="Import a plug-in protocol, to name its frames.",
)
def decode(
    capture: str | None,
    address: bytes | None,
    rkey: bytes | None,
    as_json: bool,
    summary: bool,
    trace: str | None,
    protocols: _PlugIns,
) -> None:
    """List the UCP messages in CAPTURE, a pcap or pcapng file of libucp or pyucp traffic. - is standard input."""
    if [capture, address, rkey].count(None) != 2:
        raise click.UsageError("give one of CAPTURE, --address and --rkey")
    if capture is not None:
        _decode_capture(capture, as_json, summary, trace, protocols)
    elif summary or trace is not None:
        raise click.UsageError("--summary and --trace go with a capture")
    elif protocols:
        raise click.UsageError("--protocol goes with a capture")
    elif address is not None:
        _show(address_facts(parse_address(address, in_wireup=False)), as_json)
    elif rkey is not None:
        _show(key_facts(rkey), as_json)


def _show(facts: Facts, as_json: bool) -> None:
    click.echo(json.dumps(facts, indent=2) if as_json else "\n".join(fact_lines(facts)))


def _decode_capture(path: str, as_json: bool, only_summary: bool, trace: str | None, protocols: _PlugIns) -> None:
    """Print a capture's messages, or write them as a trace, and then print the summary."""
    if trace is not None and not trace.endswith(SUFFIX):
        raise click.BadParameter(f"{trace!r} must end in {SUFFIX}", param_hint="--trace")
    with _opened(path) as file:
        decoder = Decoder(file, protocols)
        if trace is not None:
            _write_trace(decoder, trace)
        elif only_summary:
            # The summary is complete only once every message has been decoded.
            deque(decoder, maxlen=0)
        else:
            lines = output.json_lines(decoder) if as_json else output.text_lines(decoder)
            # Standard input may be a live capture, whose lines must not wait for a batch.
            batch = 1 if path == "-" else _BATCH
            while text := "".join(itertools.islice(lines, batch)):
                sys.stdout.write(text)
    summary = decoder.summary
    sys.stdout.writelines([output.json_summary(summary)] if as_json else output.summary_lines(summary))
    sys.stdout.flush()
    for note in summary.notes:
        click.echo(f"Warning: {note}", err=True)
    if not summary.messages:
        raise click.ClickException(
            "the capture holds no UCX traffic. Only tcp can be captured: between processes of one machine"
            " UCX prefers shared memory, unless UCX_TLS=tcp"
        )


@contextlib.contextmanager
def _opened(path: str) -> Iterator[io.BufferedReader]:
    try:
        file = open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-")  # noqa: SIM115
    except OSError as error:
        raise click.ClickException(f"cannot read {path}: {error.strerror or error}") from None
    with file:
        yield file


def _write_trace(decoder: Decoder, path: str) -> None:
    """Write the trace under a temporary name and then rename it, so that a failure leaves an earlier trace intact."""
    unfinished = f"{path}.{os.getpid()}.part"
    try:
        with open(unfinished, "xb") as file:
            file.writelines(output.trace_lines(decoder))
        if decoder.summary.messages:
            os.replace(unfinished, path)
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            os.remove(unfinished)
