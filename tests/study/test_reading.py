"""The format is a promise, and files get damaged. `version-1.jsonl` must never be written again."""

import json
from pathlib import Path

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pyucp
from pyucp.proto.am_id import AmId
from pyucp.study import Trace
from pyucp.study.headers import HEADERS
from pyucp.study.reading import REQUIRED
from pyucp.tracing.trace import Event
from tests.study.programs import frame, write_trace
from tests.support import ROOT

SAMPLE = Path(__file__).with_name("version-1.jsonl")
RECORDS = [json.loads(line) for line in SAMPLE.read_text().splitlines()[1:-1]]


def every_view(trace):
    json.loads(trace.perfetto(details=True))
    json.dumps(trace.profile(), allow_nan=False)
    return (trace.html() + trace.mermaid(details=True) + trace.text(details=True)).encode()


def test_a_version_1_trace_opens():
    trace = Trace.read(SAMPLE)
    assert (trace.events, trace.notes) == (RECORDS, [])
    assert "a -> b  RTS tag 0x7, 2000 B" in trace.text()
    assert "unfinished: b#" in trace.text()
    assert every_view(trace)


def test_what_version_1_has_is_still_written_under_its_name_and_is_documented():
    kinds = {kind.__name__: attrs.fields_dict(kind).keys() for kind in Event.__subclasses__()}
    page = (ROOT / "docs" / "tracing.md").read_text(encoding="utf-8").splitlines()
    assert all(fields.keys() <= kinds[kind] for kind, fields in REQUIRED.items())
    for record in RECORDS:
        assert record.keys() - {"event"} <= kinds[record["event"]]
        line = next(line for line in page if line.startswith("|") and f"`{record['event']}`" in line)
        assert all(f"`{name}`" in line for name in record.keys() - {"event", "time", "worker"})


def test_every_frame_that_a_worker_handles_has_a_header():
    assert set(AmId) - HEADERS.keys() <= {AmId.OFFLOAD_SYNC_ACK}
    assert not any("footer" in header.name for header in HEADERS.values())


def test_what_a_later_release_adds_is_borne_with(tmp_path):
    records = [{**record, "colour": ["red"]} for record in RECORDS]
    records += [{"checkpoint": 1}, {"event": "Teleported", "time": 9, "worker": "a", "parsecs": 12}]
    records += [{**frame("FrameSent", 9, "c", "new"), "am_id": 27}]
    trace = Trace.read(write_trace(tmp_path / "t.jsonl", *records, novelty=True))
    assert trace.notes == []
    assert "Teleported parsecs=12" in trace.text()
    assert "frame 27" in trace.text()
    assert trace.profile()["requests"] == Trace.read(SAMPLE).profile()["requests"]


def test_a_trace_that_is_cut_anywhere_gives_its_whole_lines_and_says_where_it_ends(tmp_path):
    whole, path = SAMPLE.read_bytes(), tmp_path / "cut.jsonl"
    for cut in range(whole.index(b"\n") + 1, len(whole) - 20, 331):
        path.write_bytes(whole[:cut])
        lines, trace = whole[: cut + 1].count(b"\n"), Trace.read(path)
        assert trace.events == RECORDS[: lines - 1]
        where = f"after line {lines}" if b"\n" in whole[cut - 1 : cut + 1] else f"in the middle of line {lines + 1}"
        assert [where in note for note in trace.notes] == [True]
        assert every_view(trace)


def test_damaged_lines_are_left_out_and_counted(tmp_path):
    lines = SAMPLE.read_bytes().splitlines()
    lines[5:5] = [b"\xff\0junk", b"", b"[1]", b'{"event":"FrameSent","time":0,"worker":"a"}', b"[" * 100_000]
    (tmp_path / "t.jsonl").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    trace = Trace.read(tmp_path)
    assert trace.events == RECORDS
    assert trace.notes == [f"{tmp_path / 't.jsonl'}: 4 unreadable lines left out, from line 6"]


VALUES = st.sampled_from([None, True, -1, 0, 1, 9, 2**64, 10**400, 1.5, float("nan"), "", "b", "zz", "\ud800", [], {}])


@settings(max_examples=80)
@given(st.data())
def test_no_change_to_the_records_breaks_a_view(tmp_path_factory, data):
    records = [dict(record) for record in RECORDS]
    places = st.integers(0, len(records) - 12)
    for place in data.draw(st.lists(places, max_size=10)):
        records.insert(data.draw(places), records.pop(place))
    for place in data.draw(st.lists(places, max_size=20)):
        records[place][data.draw(st.sampled_from(sorted(records[place])))] = data.draw(VALUES)
    assert every_view(Trace.read(write_trace(tmp_path_factory.getbasetemp() / "changed.jsonl", *records)))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "no .jsonl file"),
        (b"", "it is empty"),
        (b"\xd4\xc3\xb2\xa1", "not a pyucp trace"),
        (b'{"format":"pyucp-trace","version":2}\n', "version 2, and this pyucp reads 1"),
    ],
)
def test_what_is_no_trace_is_refused_with_the_reason(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "t.jsonl").write_bytes(content)
    with pytest.raises(pyucp.InvalidParam, match=complaint):
        Trace.read(tmp_path)


def test_a_stray_file_does_not_hide_the_rest(tmp_path):
    write_trace(tmp_path / "good.jsonl", *RECORDS)
    (tmp_path / "stray.jsonl").touch()
    trace = Trace.read(tmp_path)
    assert trace.events == RECORDS
    assert "stray.jsonl is not a pyucp trace" in trace.notes[0]


def test_an_arrival_follows_its_send_though_its_clock_is_behind(tmp_path):
    ping, pong = ("a>b", 1), ("b>a", 2)
    write_trace(
        tmp_path / "a.jsonl",
        frame("FrameSent", 5, "a", *ping),
        frame("FrameReceived", 6, "a", *pong),
        epoch=100,
        host="x",
    )
    write_trace(
        tmp_path / "b.jsonl",
        frame("FrameReceived", 1, "b", *ping),
        frame("FrameSent", 2, "b", *pong),
        epoch=50,
        host="y",
    )
    events = Trace.read(tmp_path).events
    assert [event["worker"] + event["event"][5] for event in events] == ["aS", "bR", "bS", "aR"]
    assert [event["time"] - events[0]["time"] for event in events] == [0, 0, 0, 1]


def test_files_that_contradict_each_other_are_still_read_whole(tmp_path):
    write_trace(tmp_path / "a.jsonl", frame("FrameReceived", 1, "a", "b>a"), frame("FrameSent", 2, "a", "a>b"))
    write_trace(tmp_path / "b.jsonl", frame("FrameReceived", 1, "b", "a>b"), frame("FrameSent", 2, "b", "b>a"))
    assert len(Trace.read(tmp_path).events) == 4
