"""`pyucp decode` on tcpdump's captures of unmodified libucp programs."""

import re
from collections import Counter

import pytest

from pyucp.study import Trace
from tests.interop.sniffer import capturing
from tests.interop.stock import Sandbox, build_example
from tests.study.captures import decode, decoded

COUNT = 7


def perftest(sandbox, install, flags, **settings):
    stock = install.program("ucx_perftest")
    server = sandbox.serve(stock, UCX_TLS="tcp", **settings)
    sandbox.start(stock, "127.0.0.1", *flags.split(), "-n", COUNT, "-w", 0, UCX_TLS="tcp", **settings).succeeds()
    server.succeeds()


def understood(path):
    messages, summary = decoded(path)
    assert (summary["unknown_bytes"], summary["missing_bytes"], summary["notes"]) == (0, 0, [])
    return messages


def sizes(messages, name, field="data"):
    return [message["fields"][field] for message in messages if message["message"] == name]


def test_the_stock_perftest_decodes_with_the_right_counts(install, tmp_path):
    """Each run has a size of its own. 1.22 ends a run with one byte the other way, and puts by tcp's own PUT."""
    with Sandbox() as sandbox, capturing(sandbox, path := tmp_path / "perftest.pcap"):
        for flags in "tag_bw -s 100", "tag_bw -s 1000000", "ucp_am_bw -s 200", "ucp_put_bw -s 300":
            perftest(sandbox, install, f"-t {flags}")
    messages = understood(path)
    assert [size for size in sizes(messages, "EAGER_ONLY") if size > 1] == [100] * COUNT
    assert [size for size in sizes(messages, "AM_SINGLE") if size > 1] == [200] * COUNT
    assert sizes(messages, "RTS", "size") == sizes(messages, "RTR", "size") == [1000000] * COUNT
    puts = Counter(sizes(messages, "PUT") + sizes(messages, "PUT_REQ", "length"))
    assert sum(sizes(messages, "RNDV_DATA")) + puts[1000000] * 1000000 == COUNT * 1000000
    assert len(sizes(messages, "ATP", "size")) == puts[1000000]
    assert puts[300] in (COUNT, COUNT + 1)  # 1.13 marks the end with one more
    assert len(sizes(messages, "CMPL", "link_id")) == len(sizes(messages, "PUT"))


def test_the_other_families_decode_from_a_cooked_capture(install, tmp_path):
    with Sandbox() as sandbox, capturing(sandbox, path := tmp_path / "families.pcap", "any"):
        for flags in "tag_sync_bw -s 100", "stream_bw -s 200", "ucp_get -s 300", "ucp_cswap -s 8":
            perftest(sandbox, install, f"-t {flags}")
        perftest(sandbox, install, "-t ucp_am_bw -s 1000000 -H 24")
        perftest(sandbox, install, "-t ucp_am_bw -s 100000 -H 16", UCX_RNDV_THRESH="inf")
    messages = understood(path)
    assert (sizes(messages, "EAGER_SYNC_ONLY") + sizes(messages, "EAGER_SYNC_FIRST")).count(100) == COUNT
    assert sizes(messages, "STREAM_DATA").count(200) == sizes(messages, "GET_REP").count(300) == COUNT
    assert sizes(messages, "ATOMIC_REQ", "opcode").count("CSWAP") >= COUNT  # the program adds some of its own
    assert sizes(messages, "ATOMIC_REP", "request_id") == list(
        filter(None, sizes(messages, "ATOMIC_REQ", "request_id"))
    )
    assert sizes(messages, "RTS", "header_length").count(24) == COUNT
    eager = [size for name in ("AM_SINGLE", "AM_FIRST", "AM_MIDDLE") for size in sizes(messages, name) if size > 1]
    assert sum(eager) == COUNT * 100000


def test_a_client_and_its_server_are_two_lifelines(install, tmp_path, client_server):
    with Sandbox() as sandbox, capturing(sandbox, path := tmp_path / "sockaddr.pcap"):
        sandbox.serve(client_server, "-l", "127.0.0.1", UCX_TLS="tcp")
        assert sandbox.start(client_server, "-a", "127.0.0.1", UCX_TLS="tcp").wait() == 0
    messages = understood(path)
    steps = [message["message"] for message in messages if message["message"].startswith("CM ")]
    assert steps[:4] == ["CM request", "CM reply", "CM notify", "CM disconnect"]
    assert sizes(messages, "WIREUP", "kind") == ["PRE_REQUEST", "REQUEST", "REPLY", "ACK"]
    decode(path, "--trace", tmp_path / "sockaddr.jsonl")
    diagram = Trace.read(tmp_path / "sockaddr.jsonl").mermaid()
    assert diagram.count("participant") == 2
    assert re.search(r"->>w\d: CM request", diagram)


@pytest.fixture
def client_server(install):
    return build_example(install.example("ucp_client_server.c"), install.prefix)
