"""What reads a file: settings, traces and packet captures."""

import contextlib
import io
import json
import os
import tempfile
import warnings
from collections import deque
from pathlib import Path
from unittest import mock

import pyucp
from pyucp.config import conf_file
from pyucp.config.reading import read_settings, warn_unknown
from pyucp.config.settings import Settings
from pyucp.study import Trace
from pyucp.study.capture import output
from pyucp.study.capture.decoder import Decoder
from tests.fuzz import frames
from tests.fuzz.formats import vectors
from tests.fuzz.target import Target, refusal
from tests.fuzz.transports import REQUEST
from tests.study.captures import Wire, pcap, pcapng
from tests.support import MAGIC, frame


@contextlib.contextmanager
def saved(data, name):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(data)
        yield path


def settings(data):
    with saved(data, "ucx.conf") as path, warnings.catch_warnings(), contextlib.suppress(pyucp.ConfigError):
        warnings.simplefilter("ignore", pyucp.ConfigWarning)
        with mock.patch.object(conf_file, "user_paths", return_value=[path]), mock.patch.dict(os.environ, clear=True):
            found = read_settings()
        found.entries()
        for field in "tls", "net_devices", "protos":
            warn_unknown(found, field, ["tcp", "eth0", "egr/short"])


def settings_samples():
    lines = [f"{entry.variable}={entry.default}\n".encode() for entry in Settings().entries()]
    return [
        *(b"".join(lines[start : start + 4]) for start in range(0, len(lines), 4)),
        b"[a]\nCPU vendor=AMD\nUCX_TLS=^sm,\\tcp\n[b]\nexport UCX_NET_DEVICES='eth[0-2],lo' # why\r\n",
        b'\xef\xbb\xbfUCX_RNDV_THRESH = "intra:1k,inter:inf"\nUCX_BCOPY_BW=1.5e3MBps\nUCX_PROTOS=egr/[a-s]*\n',
    ]


def trace(data):
    with saved(data, "a.jsonl") as path, refusal():
        found = Trace.read(path)
        json.loads(found.perfetto(details=True))
        json.dumps(found.profile(), allow_nan=False)
        (found.html() + found.mermaid(details=True) + found.text(details=True)).encode()


def trace_samples():
    head, *lines = (Path(__file__).parent.parent / "study" / "version-1.jsonl").read_bytes().splitlines(True)
    return [b"".join([head, *lines[start : start + 30]]) for start in range(0, len(lines), 30)]


def capture(data):
    for lines in output.text_lines, output.json_lines, output.trace_lines:
        with refusal():
            decoder = Decoder(io.BufferedReader(io.BytesIO(data)))
            deque(lines(decoder), maxlen=0)
            deque(output.summary_lines(decoder.summary), maxlen=0)


def capture_samples():
    one_of_each = {each[0]: frame(each[0], each[frames.HEAD.size :][:120]) for each in frames.overhear(0)}
    found = []
    for version, said in (4, [MAGIC + REQUEST, *one_of_each.values()]), (6, vectors("CM_REQUEST")[:1]):
        wire = Wire(version)
        packets = [*wire.open(), *(wire.packet(0, data) for data in said)]
        found += pcap(packets), pcapng(packets, "vlan")
    return found


TARGETS = {
    "settings": Target(settings, settings_samples),
    "trace": Target(trace, trace_samples, examples=40),
    "capture": Target(capture, capture_samples, examples=60),
}
