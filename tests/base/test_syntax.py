import contextlib
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyucp.config import allowlist, syntax
from pyucp.config.settings import DEFINITIONS
from pyucp.config.syntax import INF, ByLocality

KEYED = syntax.by_locality(syntax.THRESHOLD)
TIME = syntax.TIME.or_word("inf", math.inf)
VERSION = syntax.one_of(v1=1, v2=2)

ACCEPTED = [
    (syntax.THRESHOLD, {"0": 0, "17b": 17, "8k": 8192, "8KB": 8192, "2m": 2**21, "3Gb": 3 * 2**30, "1t": 2**40}),
    (syntax.THRESHOLD, {"inf": INF, "INF": INF, "-1": INF, "99999999999t": INF, "auto": None, "Auto": None}),
    (TIME, {"2": 2, "1.5s": 1.5, "2m": 120, "5ms": 5e-3, "100us": 1e-4, "10000000.00us": 10, "3ns": 3e-9}),
    (TIME, {"1e-3": 1e-3, "inf": math.inf, "INF": math.inf}),
    (syntax.BANDWIDTH, {"10MBps": 10 * 2**20, "10GB/s": 10 * 2**30, "10Gbps": 1280 * 2**20, "1e9Bs": 1e9}),
    (syntax.BOOLEAN, {"y": True, "YES": True, "1": True, "on": True, "N": False, "no": False, "0": False}),
    (syntax.COUNT, {"0": 0, "25": 25}),
    (syntax.NUMBER, {"1.000": 1, "-2.5": -2.5}),
    (syntax.PORTS, {"0": range(1), "80": range(80, 81), "5000-65535": range(5000, 65536)}),
    (VERSION, {"v1": 1, "V2": 2}),
    (syntax.list_of(VERSION), {"v2,v1": (2, 1)}),
    (KEYED, {"4k": ByLocality(4096, 4096), "intra:1k,inter:auto": ByLocality(1024, None)}),
    (KEYED, {"4k,inter:2k": ByLocality(4096, 2048), "inter:2k,4k": ByLocality(4096, 2048)}),
]
REFUSED = [
    (syntax.THRESHOLD, ["1.5k", "8KiB", "8 k", "0x100", "1p", "", "8kbx", "-2", "k", "1_000", "8k\n"]),
    (TIME, ["1h", "2min", "-1s", "nan", "1e999", "auto", ""]),
    (syntax.BANDWIDTH, ["10", "10MB", "10mbs", "inf"]),
    (syntax.BOOLEAN, ["true", "ON", "2", ""]),
    (syntax.COUNT, ["abc", "3x", "-1", "1.5"]),
    (syntax.NUMBER, ["nan", "inf", "1,5"]),
    (syntax.PORTS, ["6-5", "65536", "1-70000", "5-", "-5"]),
    (VERSION, ["v3", "1"]),
    (KEYED, ["intra:1k", "node:1k,2k", ":4k", "intra:,inter:1", "1k,"]),
    (allowlist.TRANSPORTS, ["", "all,tcp"]),
]


@pytest.mark.parametrize(("kind", "text", "value"), [(k, *pair) for k, pairs in ACCEPTED for pair in pairs.items()])
def test_a_value_means_what_it_means_to_libucp(kind, text, value):
    assert kind.parse(text) == value


@pytest.mark.parametrize(("kind", "text"), [(kind, text) for kind, texts in REFUSED for text in texts])
def test_a_malformed_value_is_refused(kind, text):
    with pytest.raises(ValueError):  # noqa: PT011 (the setting adds the words)
        kind.parse(text)


@given(st.text() | st.text("0123456789.,:-+^[]\\*ekmBbspinfautr", max_size=12))
def test_any_text_gives_a_value_or_a_value_error(text):
    for definition in DEFINITIONS.values():
        with contextlib.suppress(ValueError):
            definition.syntax.mend(text)
        try:
            value = definition.syntax.parse(text)
        except ValueError:
            continue
        assert value == definition.syntax.parse(text)  # so never NaN


TRANSPORTS = ["self", "tcp", "posix", "cma", "rc_verbs"]
DEVICES = ["lo", "eth0", "eth2", "eth02", "eth10", "mlx5_1:1"]
PROTOCOLS = ["egr/short", "egr/multi/zcopy", "rndv/am/zcopy"]


@pytest.mark.parametrize(
    ("kind", "names", "text", "allowed"),
    [
        (allowlist.TRANSPORTS, TRANSPORTS, "all", TRANSPORTS),
        (allowlist.TRANSPORTS, TRANSPORTS, "^all", TRANSPORTS),
        (allowlist.TRANSPORTS, TRANSPORTS, "tcp,self,", ["self", "tcp"]),
        (allowlist.TRANSPORTS, TRANSPORTS, "^tcp,self", ["posix", "cma", "rc_verbs"]),
        (allowlist.TRANSPORTS, TRANSPORTS, "tcp,^self", ["tcp"]),
        (allowlist.TRANSPORTS, TRANSPORTS, "TCP, self", []),
        (allowlist.TRANSPORTS, TRANSPORTS, "sm", ["posix", "cma"]),
        (allowlist.TRANSPORTS, TRANSPORTS, "mm,rc", ["posix", "rc_verbs"]),
        (allowlist.TRANSPORTS, TRANSPORTS, "^shm,ib", ["self", "tcp"]),
        (allowlist.TRANSPORTS, TRANSPORTS, "\\sm,\\tcp", ["tcp"]),
        (allowlist.DEVICES, DEVICES, "eth[0-2]", ["eth0", "eth2"]),
        (allowlist.DEVICES, DEVICES, "^eth[1-999999999],lo", ["eth0", "eth02", "mlx5_1:1"]),
        (allowlist.DEVICES, DEVICES, "mlx5_[0-1]:1", ["mlx5_1:1"]),
        (allowlist.DEVICES, DEVICES, "eth*", []),
        (allowlist.DEVICES, DEVICES, "", []),
        (allowlist.PROTOCOLS, PROTOCOLS, "egr/*", ["egr/short", "egr/multi/zcopy"]),
        (allowlist.PROTOCOLS, PROTOCOLS, "^*zcopy*", ["egr/short"]),
    ],
)
def test_a_list_allows_what_it_names(kind, names, text, allowed):
    assert list(filter(kind.parse(text).allows, names)) == allowed


def test_the_unknown_items_are_those_that_stand_for_nothing():
    assert allowlist.TRANSPORTS.parse("sm,tpc,tcp,tpc,cuda").unknown(iter(TRANSPORTS)) == ["tpc", "cuda"]
    assert allowlist.DEVICES.parse("^eth[0-1],ib[0-1]").unknown(DEVICES) == ["ib[0-1]"]
    assert allowlist.DEVICES.parse("all").unknown([]) == []
