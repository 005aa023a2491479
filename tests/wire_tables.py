"""Keeps the tables in docs/wire-format.md in step with the headers: python -m tests.wire_tables"""

import re
from pathlib import Path

from pyucp.base.header import Header
from pyucp.proto.flow.wire import Family
from pyucp.rma.wire import AtomicOp
from pyucp.rndv.wire import Opcode
from pyucp.study.headers import FOOTERS, HEADERS
from pyucp.transports.tcp import wire as tcp
from pyucp.wireup.wire import ErrorMode, Kind

PAGE = Path(__file__).parents[1] / "docs" / "wire-format.md"
TYPES = {"B": "u8", "b": "i8", "H": "u16", "I": "u32", "Q": "u64"}

AFTER_THE_HEADER = {
    "WIREUP": "a worker address",
    "EAGER_ONLY": "data",
    "EAGER_FIRST": "data",
    "EAGER_MIDDLE": "data",
    "EAGER_SYNC_ONLY": "data",
    "EAGER_SYNC_FIRST": "data",
    "RTS": "a remote key, unless `address` is 0; an active message's header",
    "RTR": "a remote key, unless `address` is 0",
    "RNDV_DATA": "data",
    "STREAM_DATA": "data",
    "PUT": "data",
    "GET_REP": "data",
    "ATOMIC_REQ": "the operand; for `CSWAP`, the value to compare with and then the one to store",
    "ATOMIC_REP": "the old value",
    "AM_SINGLE": "data, the user's header",
    "AM_FIRST": "data, the user's header",
    "AM_MIDDLE": "data",
    "AM_SINGLE_REPLY": "data, the user's header",
    "PROTOCOLS": "a u32 code for each plug-in protocol",
    "PLUG_IN": "the rest of the header that `code` stands for, and data",
    "CONN_REQ": "the sender's listening address. This is the form of an `event` that is `REQUEST`",
    "PUT_REQ": "`length` bytes, outside the frame",
}
VALUES = {
    "`kind` of `WIREUP`": Kind,
    "`error_mode` of `WIREUP`": ErrorMode,
    "`opcode` of `RTS`": Opcode,
    "`family` of `CREDIT_REQUEST` and `CREDIT_GRANT`": Family,
    "`opcode` of `ATOMIC_REQ`": AtomicOp,
    "`event` of tcp's `CM`": tcp.Event,
}


def layout(header):
    codes = header.pack.__self__.format.removeprefix("<")
    return ", ".join(f"{TYPES[code]} `{name}`" for code, name in zip(codes, header.fields, strict=True))


def frames(headers):
    yield "Id", "Frame", "Header", "Bytes", "Then"
    for header in headers:
        after = AFTER_THE_HEADER.get(header.name, "")
        if header.am_id in FOOTERS:
            after += f", {layout(FOOTERS[header.am_id])}"
        yield header.am_id, f"`{header.name}`", layout(header), header.size, after


def values():
    yield "Field", "Values"
    for field, members in VALUES.items():
        yield field, ", ".join(f"{member.value} `{member.name}`" for member in members)


def table(head, *rows):
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [head, ["---"] * len(head), *rows])


def current_page():
    """The page, with its tables made afresh."""
    tables = {
        "UCP's frames": frames(HEADERS.values()),
        "values": values(),
        "tcp's frames": frames(each for each in vars(tcp).values() if isinstance(each, Header)),
    }
    return re.sub(
        r"(?s)(<!-- generated: (.*?) -->\n).*?(<!-- end -->)",
        lambda found: f"{found[1]}{table(*tables[found[2]])}\n{found[3]}",
        PAGE.read_text(encoding="utf-8"),
    )


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
