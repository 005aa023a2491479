"""`check_protocol` passes right protocols, and names what is wrong with wrong ones."""

import attrs
import pytest

import pyucp
from pyucp.am import send as am
from pyucp.protocols import ZCOPY_PRIORITY, Candidate, Copying, MultiFragment, Operation, PlugInHeader, TagReceiver
from pyucp.stream.send import StreamBcopy
from pyucp.tag.send import EagerMultiZcopy, EagerSync
from pyucp.testing import ConformanceError, SimulatedDevice, check_protocol
from tests.proto.plug_ins import CompressedEager, from_the_page

SMALL = {"devices": [SimulatedDevice(segment_size=1024)], "max_size": 3000}
SEND = "return link.am.am_send(DEFLATED.am_id, DEFLATED.pack(tag, len(payload)), data, completion)"
DELIVER = "tags.on_message(tag, inflate(frame[DEFLATED.size :], length), origin)"
LATE = "engine.driver.call_at(engine.driver.now() + 1, lambda: tags.on_message(tag, message, origin))"

# Each has the edits that spoil the page's protocol, and what the failure must say.
WRONG = {
    "installs no handler": ([("engine.handle(DEFLATED, on_deflated)", "pass")], "install gives DEFLATED no handler"),
    "has no description": ([('description = "eager, compressed"', "")], "no attribute 'description'"),
    "never wins": (
        [("cost, threshold=SMALLEST, priority=ZCOPY_PRIORITY + 1", "cost * 2")],
        "never selected for a tag_send.*other protocols win",
    ),
    "forgets the code in its header's size": (
        [("header_size = DEFLATED.size", "header_size = 12")],
        "any size that is offered.*a frame of 102. bytes is over the segment_size.*of 101. bytes",
    ),
    "lets data grow": (
        [("min(bytes(payload), zlib.compress(payload, 1), key=len)", "zlib.compress(payload, 1)")],
        "over the segment_size",
    ),
    "refuses its smallest size": ([("if not SMALLEST <= length", "if not SMALLEST < length")], "claims 200 bytes"),
    "loses a byte": ([("    return message\n", "    return message[:-1]\n")], "of 200 bytes arrived with 199"),
    "keeps half of the tag": ([("return transfer.tag", "return transfer.tag % 2**32")], "never arrived"),
    "ignores a full lane": ([(SEND, f"{SEND[7:]}\n        return pyucp.Status.OK")], "never arrived.*under seed"),
    "drops the completion": ([("data, completion)", "data, lambda: None)")], "its send never ended"),
    "delivers late": (
        [(DELIVER, f"message = inflate(frame[DEFLATED.size :], length)\n            {LATE}")],
        "in the order sent.*another message",
    ),
    "lets zlib's error out": (
        [("except zlib.error as", "except KeyError as")],
        "never trusted.*error: Error -3.*DEFLATED frame has noise for data",
    ),
    "allocates what the peer claims": (
        [("    if not SMALLEST <=", "    bytearray(length)\n    if not SMALLEST <=")],
        r"allocated \d+ bytes on the peer's word.*has 67108864 for its length",
    ),
}


@pytest.mark.parametrize("mistake", WRONG)
def test_a_wrong_protocol_fails_with_its_cause(mistake):
    edits, cause = WRONG[mistake]
    with pytest.raises(ConformanceError, match=f"(?s)^egr/deflate .*{cause}"):
        check_protocol(from_the_page(*edits).CompressedEager, **SMALL)


def test_a_protocol_that_pays_no_credit_for_its_data_fails():
    wrong = type("Unpaid", (CompressedEager,), {"eager": False})
    with pytest.raises(ConformanceError, match=r"(?s)held back.*must be `eager`"):
        check_protocol(wrong, devices=[SimulatedDevice(segment_size=16384)], seeds=1)


def test_the_protocol_of_the_page_passes():
    """The page itself runs the check on the default devices."""
    assert check_protocol(CompressedEager, **SMALL) is None


@pytest.mark.parametrize("built_in", [EagerMultiZcopy, EagerSync, am.MultiBcopy, StreamBcopy])
def test_a_built_in_protocol_passes_as_a_plug_in(built_in):
    class Renamed(built_in):
        name = "renamed"

        @classmethod
        def probe(cls, query):
            return (attrs.evolve(offer, threshold=0, priority=100) for offer in super().probe(query))

    assert check_protocol(Renamed, seeds=1, **SMALL) is None


def test_a_mistake_in_the_call_is_not_blamed_on_the_protocol():
    with pytest.raises(TypeError, match="must be a subclass of"):
        check_protocol(CompressedEager(64))
    with pytest.raises(pyucp.InvalidParam, match="seeds must be 1 or more"):
        check_protocol(CompressedEager, seeds=0)
    with pytest.raises(pyucp.ConfigError, match="RNDV_THRESH"):
        check_protocol(CompressedEager, {"RNDV_THRESH": "soon"})
    with pytest.raises(pyucp.Unsupported, match="serves none of those"):
        check_protocol(type("Put", (CompressedEager,), {"operations": (Operation.PUT,)}))


CHUNK = PlugInHeader("CHUNK", tag="Q", length="I", offset="I")


class Chunks(MultiFragment):
    """Sends a message in fragments of its own, and delivers it at the last."""

    name = description = "egr/chunks"
    operations = (Operation.TAG_SEND,)
    headers = (CHUNK,)
    header_size = CHUNK.size
    copying = Copying.BCOPY

    @classmethod
    def probe(cls, query):
        for offer in super().probe(query):
            yield Candidate(offer.protocol, offer.cost.within(100, 30000), threshold=100, priority=ZCOPY_PRIORITY + 1)

    def header(self, transfer):
        return CHUNK.am_id, CHUNK.pack(transfer.tag, transfer.length, transfer.offset)

    @classmethod
    def install(cls, engine):
        tags, unfinished = engine.part(TagReceiver), {}

        def on_chunk(frame, origin):
            tag, length, offset = CHUNK.parse(frame)
            data = unfinished.pop(origin, b"")
            if offset != len(data) or length > 30000:
                raise pyucp.ProtocolError("a CHUNK is out of place")
            data += frame[CHUNK.size :]
            if len(data) < length:
                unfinished[origin] = data
            else:
                tags.on_message(tag, data, origin)

        engine.handle(CHUNK, on_chunk)


def test_a_plug_ins_fragments_keep_to_one_lane_and_so_to_their_order():
    check_protocol(Chunks, devices=[SimulatedDevice(name, segment_size=8192) for name in ("rail0", "rail1")], seeds=2)
