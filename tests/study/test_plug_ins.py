"""The tools know a plug-in's frames by name and by their fields."""

import base64
import gzip
import json
import re
import subprocess
import sys

import pytest

import pyucp
from pyucp.proto.plug_in_header import PROTOCOLS
from pyucp.protocols import PlugInHeader
from pyucp.study import Trace
from pyucp.study.capture import output
from pyucp.study.capture.decoder import Decoder
from pyucp.study.fields import row_fields
from pyucp.testing import Simulation
from pyucp.transports.tcp.wire import frame
from tests.proto.plug_ins import DEFLATED, TEXT, CompressedEager
from tests.study.captures import decode, pcap
from tests.study.test_decode import HELLO, conversation
from tests.support import TIMEOUT


def exchange(host):
    a, b = host.create_worker(name="a"), host.create_worker(name="b")
    endpoint, messages = a.connect(b.address), {7: TEXT, 8: b"tiny", 9: TEXT[:300]}
    sends = [endpoint.tag_send(data, tag) for tag, data in messages.items()]
    pyucp.wait_all([*sends, *(b.tag_recv(bytearray(len(TEXT)), tag) for tag in messages)], TIMEOUT)


@pytest.fixture
def recorded(tmp_path):
    with pyucp.Context({"TLS": "tcp", "TRACE": str(tmp_path)}, protocols=[CompressedEager]) as context:
        exchange(context)
    return tmp_path


def test_each_view_names_the_frame_and_joins_it_to_its_message():
    with Simulation(schedule={}, protocols=[CompressedEager]) as sim:
        exchange(sim)
        trace = Trace(sim.events)
    viewer = gzip.decompress(base64.b64decode(re.search(r"H4sI[\w+/=]+", trace.html())[0])).decode()
    for view in trace.text(), trace.mermaid(), viewer, trace.perfetto():
        assert "DEFLATED tag 0x7, length 420, " in view
        assert "PLUG_IN" not in view
    assert "PROTOCOLS has 1 plug-in" in trace.text()
    assert "PROTOCOLS shares 1 plug-in" in trace.text()
    assert "DEFLATED" in {each["frame"] for each in trace.profile()["frames"]}
    arrows = [arrow for arrow in trace._timeline.arrows if arrow.message is not None]
    assert [(each.name, each.family, each.message.tag, each.message.protocol) for each in arrows] == [
        ("DEFLATED", "plugin", 7, "egr/deflate"),
        ("EAGER_ONLY", "eager", 8, "egr/short"),
        ("DEFLATED", "plugin", 9, "egr/deflate"),
    ]
    assert len(trace._timeline.messages) == 3
    assert {"tag": "0x9", "length": "300"}.items() <= row_fields(arrows[2].received).items()


def test_a_process_that_lacks_the_plug_in_reads_its_frames_from_either_side(recorded):
    for path in recorded, *recorded.iterdir():
        command = [sys.executable, "-m", "pyucp", "trace", "export", str(path)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, check=True)
        assert "DEFLATED tag 0x9, length 300, " in done.stdout


def test_a_trace_keeps_the_whole_header_and_none_of_the_data(recorded):
    events = [each for each in Trace.read(recorded).events if each.get("am_id") == DEFLATED.am_id]
    headers = [DEFLATED.pack(7, len(TEXT)).hex(), DEFLATED.pack(9, 300).hex()]
    assert sorted((each["header"], each["payload"]) for each in events) == [(each, "") for each in sorted(headers * 2)]


@pytest.mark.parametrize("layout", ["tag:9999999999Q", "tag", "a:Q b:Q c:Q"])
def test_a_damaged_definition_leaves_the_frame_with_its_code(recorded, layout):
    for path in recorded.iterdir():
        path.write_text(path.read_text().replace(DEFLATED.layout, layout))
    assert f"PLUG_IN code {DEFLATED.code:#x}, " in Trace.read(recorded).text()


def test_the_decoder_names_the_frames_of_the_protocols_that_it_is_given(tmp_path):
    signed = PlugInHeader("SIGNED", key="2s", rkey="B")
    pieces = [
        frame(PROTOCOLS.am_id, PROTOCOLS.pack(1, 0) + bytes([0xAB, 0, 0, 0])),
        frame(DEFLATED.am_id, DEFLATED.pack(7, 420) + bytes(30)),
        frame(signed.am_id, signed.pack(b"\x01\x02", 3)),
    ]
    path = tmp_path / "capture"
    path.write_bytes(pcap(conversation([HELLO, *pieces])))

    def decoded(lines, protocols):
        with path.open("rb") as file:
            return list(lines(Decoder(file, protocols)))

    both = [type("Both", (CompressedEager,), {"headers": (DEFLATED, signed)})]
    _, listed, unknown, _ = decoded(output.text_lines, [])
    assert listed.endswith("PROTOCOLS link_id=0x1 is_reply=0 codes=0xab\n")
    assert unknown.endswith(f"PLUG_IN code={DEFLATED.code:#x} data=42\n")
    *_, first, second = decoded(output.text_lines, both)
    assert first.endswith("DEFLATED tag=0x7 length=420 data=30\n")
    assert second.endswith("SIGNED key=0102 rkey=3 data=0\n")
    assert json.loads(decoded(output.json_lines, both)[-1])["fields"] == {"key": "0102", "rkey": 3, "data": 0}
    (tmp_path / "capture.jsonl").write_bytes(b"".join(decoded(output.trace_lines, both)))
    assert "DEFLATED" in Trace.read(tmp_path).text()


def test_the_decode_command_imports_the_protocols_that_it_is_told_of(tmp_path):
    path = tmp_path / "capture"
    path.write_bytes(pcap(conversation([HELLO, frame(DEFLATED.am_id, DEFLATED.pack(7, 420))])))
    found = decode(path, "--protocol", "tests.proto.plug_ins:CompressedEager")
    assert "DEFLATED tag=0x7 length=420" in found.output
    assert "no attribute 'Missing'" in decode(path, "--protocol", "tests.proto.plug_ins:Missing", status=2).output
