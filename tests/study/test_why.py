"""Why this protocol, and why these lanes. Every suggested setting is applied to a new worker."""

import importlib.util
import json

import pytest
from click.testing import CliRunner

import pyucp
from pyucp.cli import main
from pyucp.study import Trace, why_lanes, why_protocol
from pyucp.study.plots import cost_figure
from pyucp.study.selection import selection_for
from pyucp.testing import SimulatedDevice, Simulation
from pyucp.tracing.trace import ProtocolChosen

RDMA = SimulatedDevice("fast", latency=1e-6, segment_size=8192, put=True, get=True)
SLOW = SimulatedDevice("slow", latency=9e-6, segment_size=8192, put=True, get=True)


def simulated(config=None, devices=(RDMA,)):
    sim = Simulation(config=config, schedule={}, devices=devices)
    receiver = sim.create_worker(name="b")
    return sim, sim.create_worker(name="a").connect(receiver.address), receiver


def real(make_context, **config):
    context = make_context(**config)
    endpoint = context.create_worker().connect(context.create_worker().address)
    endpoint.ready().wait(30)
    return endpoint


@pytest.mark.parametrize("size", [0, 100, 5000, 20000, 1 << 20])
@pytest.mark.parametrize("config", [{}, {"UCX_RNDV_THRESH": "4k"}, {"PYUCP_COST_PROFILE": "libucp"}], ids=str)
def test_the_answer_and_every_suggestion_are_what_a_send_then_does(size, config):
    choice = why_protocol(simulated(config)[1], size)
    suggested = [each for each in choice.candidates if each.wins_with is not None]
    assert suggested
    for each in [choice.candidates[0], *suggested]:
        sim, endpoint, _ = simulated(config | (each.wins_with or {}))
        assert why_protocol(endpoint, size).description == each.description
        endpoint.tag_send(bytes(size), 1)
        assert next(event.protocol for event in sim.events if type(event) is ProtocolChosen) == each.protocol


@pytest.mark.parametrize("tls", ["self", "tcp", "all"])
@pytest.mark.parametrize("operation", ["tag_send", "am_send", "stream_send", "put"])
def test_suggestions_hold_on_real_transports(make_context, tls, operation):
    def ask(**change):
        context = make_context(**{"TLS": tls, **change})
        worker = context.create_worker()
        endpoint = worker.connect((worker if tls == "self" else context.create_worker()).address)
        endpoint.ready().wait(30)
        return why_protocol(endpoint, 100_000, operation)

    winner, *losers = ask().candidates
    assert winner.chosen
    for each in (each for each in losers if each.wins_with):
        assert ask(**each.wins_with).description == each.description


def test_terms_add_up_and_crossovers_are_where_the_answer_changes():
    _, endpoint, _ = simulated()
    choice = why_protocol(endpoint, 5000)
    able = [each for each in choice.candidates if each.seconds is not None]
    assert [sum(each.terms.values()) for each in able] == pytest.approx([each.seconds for each in able])
    assert (able[0].reason, able[1].reason[:8]) == ("it costs least", "it costs")
    assert len(choice.crossovers) > 1
    for crossover in choice.crossovers:
        before, after = (why_protocol(endpoint, crossover["size"] + step).protocol for step in (-1, 0))
        assert (before, after) == (crossover["from"], crossover["to"])
    assert json.loads(json.dumps(choice.as_dict()))["protocol"] == choice.protocol


def test_a_bar_names_the_setting_and_where_it_came_from():
    choice = why_protocol(simulated({"RNDV_THRESH": "64", "PROTOS": "^egr/single/bcopy"})[1], 100)
    short = next(each for each in choice.candidates if each.protocol == "egr/short")
    assert "UCX_RNDV_THRESH=64, from the config argument" in short.reason
    assert short.wins_with == {"UCX_RNDV_THRESH": "auto"}
    assert "no offer from egr/single/bcopy: UCX_PROTOS=^egr/single/bcopy" in str(choice)


def test_a_key_decides_how_a_put_goes():
    _, endpoint, _ = simulated()
    assert why_protocol(endpoint, 64, "put").protocol == "put/offload/zcopy"
    assert why_protocol(endpoint, 64, "put", rkey=endpoint.unpack_rkey(bytes(9))).protocol == "put/am/bcopy"


def test_an_atomic_is_told_only_of_the_sizes_that_it_can_have():
    sim = Simulation()
    endpoint = sim.create_worker().connect(sim.create_worker().address)
    choice = why_protocol(endpoint, 8, "amo_fetch")
    assert (choice.candidates[0].wins_at, choice.crossovers) == ([(4, 4), (8, 8)], [])


def test_bad_questions_are_named():
    _, endpoint, _ = simulated()
    for arguments, words in [((-1,), "not -1"), ((1, "send"), "choose from tag_send"), ((64, "amo_post"), "4 or 8")]:
        with pytest.raises(pyucp.InvalidParam, match=words):
            why_protocol(endpoint, *arguments)
    with pytest.raises(TypeError, match="expected an Endpoint"):
        why_lanes("endpoint")


def test_a_lane_that_loses_says_by_how_much_and_its_suggestions_hold():
    choice = why_lanes(simulated(devices=[SLOW, RDMA])[1])
    assert (choice.candidates[0].device, choice.candidates[0].lane) == ("sim/fast", 0)
    slow = next(each for each in choice.candidates if each.device == "sim/slow" and each.gains_with)
    assert slow.seconds["am"] - choice.candidates[0].seconds["am"] == pytest.approx(8e-6)
    assert slow.gains_with["am"] == {"UCX_NET_DEVICES": "slow"}
    for job, change in slow.gains_with.items():
        after = why_lanes(simulated(change, [SLOW, RDMA])[1])
        assert any(job in each.jobs for each in after.candidates if each.device == "sim/slow")


def test_lane_suggestions_hold_on_real_transports(make_context):
    choice = why_lanes(real(make_context, TLS="all"))
    assert "it is another worker" in str(choice)
    for each in choice.candidates:
        for job, change in each.gains_with.items():
            after = why_lanes(real(make_context, **change))
            assert any(job in other.jobs for other in after.candidates if other.device == each.device)


def test_an_endpoint_by_socket_address_has_lanes_once_it_is_ready(make_context):
    worker = make_context().create_worker()
    listener = worker.listen("127.0.0.1")
    endpoint = worker.connect(("127.0.0.1", listener.port))
    with pytest.raises(pyucp.InvalidParam, match="wait for its ready"):
        why_protocol(endpoint, 1)
    pyucp.wait_all([listener.accept(), endpoint.ready()], 30)
    assert "made by socket address" in str(why_lanes(endpoint))


@pytest.mark.parametrize(("scheme", "arrow"), [("get_zcopy", "direct read"), ("put_zcopy", "direct write")])
def test_data_that_moves_without_frames_is_an_arrow(scheme, arrow):
    sim, endpoint, receiver = simulated({"RNDV_THRESH": "1", "RNDV_SCHEME": scheme})
    pyucp.wait_all([endpoint.tag_send(bytes(500), 1), receiver.tag_recv(bytearray(500), 1)])
    trace = Trace(sim.events)
    assert f"w0->>w1: {arrow} 500 B\n" in trace.mermaid(tag=1)
    assert arrow not in [line["frame"] for line in trace.profile()["frames"]]
    for worker in "ab":  # one of the two has the access, and then its peer has left no trace
        alone = Trace(event for event in sim.events if event.worker == worker)
        assert (arrow in alone.perfetto()) == (worker == ("b" if scheme == "get_zcopy" else "a"))


def info(*flags, status=0):
    result = CliRunner().invoke(main, ["info", *map(str, flags)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_the_command_asks_of_a_described_device():
    def answer(figures):
        why = json.loads(info("-e", "--device", figures, "--size", "64k", "--json"))["endpoint"]["why"]
        return why["protocols"][0]["description"]

    assert "read from remote" in answer("latency=1us,bandwidth=25GBps,get=y")
    assert "eager" in answer("latency=1ms,bandwidth=25GBps,get=y")
    assert "# tag_send of 8 bytes: egr/short" in info("-e", "-s", 8)
    assert "'speed' is not one of" in info("-e", "--device", "speed=1", status=2)
    assert "go with -e" in info("-v", "--size", 1, status=2)


def test_the_thick_line_of_a_plot_is_the_cost_of_the_chosen_protocol(tmp_path):
    pytest.importorskip("matplotlib")
    _, endpoint, _ = simulated()
    costs = cost_figure([selection_for(endpoint, "tag_send")]).axes[0]
    starts = [line.get_xydata()[0] for line in costs.lines if line.get_linewidth() == 4 and len(line.get_xdata())]
    assert len(starts) > 2
    for size, seconds in starts:
        assert why_protocol(endpoint, round(size)).candidates[0].seconds == pytest.approx(seconds)
    info("-e", "-u", "ta", "--plot", tmp_path / "costs.svg")
    assert "egr/short: eager short" in (tmp_path / "costs.svg").read_text(encoding="utf-8")


def test_a_plot_without_matplotlib_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "the `plot` extra" in info("-e", "--plot", tmp_path / "costs.png", status=1)
