"""A value that libucp starts with does not stop pyucp, and means the same where it can."""

import math
import os
import subprocess
import warnings

import pytest

import pyucp
from pyucp.config.reading import read_settings
from pyucp.config.syntax import INF, ByLocality
from tests.base.installs import each_install, require
from tests.support import SIZES, assert_reaches

VALID = [
    ("RNDV_FRAG_SIZE", "cuda:32M", 512 << 10),
    ("RNDV_FRAG_SIZE", "cuda:auto,HOST:1m", 1 << 20),
    ("MAX_RNDV_RAILS", "inf", 16),
    ("MAX_RNDV_RAILS", "32", 16),
    ("MAX_RNDV_RAILS", "0", 0),
    ("MAX_EAGER_RAILS", "0", 0),
    ("MAX_RMA_RAILS", "0", 0),
    ("TM_THRESH", "auto", INF),
    ("TM_FORCE_THRESH", "auto", INF),
    ("RNDV_SEND_NBR_THRESH", "auto", None),
    ("MIN_RNDV_CHUNK_SIZE", "inf", INF),
    ("MIN_RMA_CHUNK_SIZE", "auto", INF),
    ("MULTI_LANE_MAX_RATIO", "inf", math.inf),
    ("RC_RETRY_COUNT", "inf", INF),
    ("KEEPALIVE_INTERVAL", "auto", math.inf),
    ("POSIX_FIFO_SIZE", "32768", 32768),
]
MENDED = [
    ("RNDV_THRESH", "8kbytes", ByLocality(8192, 8192)),
    ("RNDV_THRESH", " 8k", ByLocality(8192, 8192)),
    ("ZCOPY_THRESH", "-2", INF),
    ("MAX_RNDV_RAILS", "1.5", 1),
    ("MAX_EAGER_RAILS", "-1", 16),
    ("MULTI_LANE_MAX_RATIO", "0.5", 1),
    ("RNDV_PERF_DIFF", "200%", 100),
    ("BCOPY_BW", "10 GBps", 10 << 30),
    ("TCP_TX_SEG_SIZE", "255", 256),
    ("TCP_TX_SEG_SIZE", "2g", 8 << 10),
    ("TCP_RX_SEG_SIZE", "inf", 64 << 10),
    ("RNDV_FRAG_SIZE", "host:inf", 512 << 10),
    ("TCP_KEEPIDLE", "5msec", 5e-3),
    ("KEEPALIVE_INTERVAL", "-1", 20),
    ("IB_GID_INDEX", "inf", None),
    ("IB_SL", "99", None),
    ("WARN_UNUSED_ENV_VARS", "false", True),
]


@pytest.mark.parametrize(("name", "text", "value"), VALID)
def test_a_value_that_libucp_documents_passes_in_silence(name, text, value):
    with warnings.catch_warnings(action="error"):
        assert getattr(read_settings({name: text}, isolated=True), name.lower()) == value


@pytest.mark.parametrize(("name", "text", "value"), MENDED)
def test_a_value_that_libucp_only_puts_up_with_is_mended_with_a_warning(name, text, value):
    with pytest.warns(pyucp.ConfigWarning, match=f"UCX_{name}={text}, from the config argument.*goes on with"):
        assert getattr(read_settings({name: text}, isolated=True), name.lower()) == value


@pytest.mark.filterwarnings("ignore::pyucp.ConfigWarning")
@pytest.mark.parametrize("tls", ["tcp", "all"])
@pytest.mark.parametrize(("name", "text"), [each[:2] for each in VALID + MENDED])
def test_messages_of_every_size_arrive_under_it(make_context, tls, name, text):
    context = make_context(**{"TLS": tls, name: text})
    sender, receiver = context.create_worker(), context.create_worker()
    endpoint = sender.connect(receiver.address)
    for size in SIZES:
        assert_reaches(endpoint, receiver, size)


@pytest.mark.slow
@each_install
@pytest.mark.parametrize(("name", "text"), [each[:2] for each in VALID + MENDED])
def test_libucp_does_start_with_it(prefix, name, text):
    require(prefix)
    env = {**os.environ, "UCX_TLS": "self,tcp,posix", "UCX_NET_DEVICES": "lo", f"UCX_{name}": text}
    command = [prefix / "bin" / "ucx_info", "-w", "-u", "t"]
    assert "UCP worker" in subprocess.run(command, env=env, capture_output=True, text=True, timeout=60).stdout
