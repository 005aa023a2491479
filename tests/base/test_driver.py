"""The driver for real descriptors and real time."""

import select
import socket
import threading
from types import SimpleNamespace

import pytest

from pyucp.drivers.selector_driver import SelectorDriver
from tests.field import programs
from tests.support import TIMEOUT, Child


@pytest.fixture
def driver():
    driver = SelectorDriver([], 1e-4)
    yield driver
    driver.close()


@pytest.fixture
def sockets():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield ours, theirs


def test_timers_wake_a_wait_in_order_of_time_unless_canceled(driver):
    goal, calls, start = SimpleNamespace(done=False), [], driver.now()
    driver.call_at(start + 0.03, lambda: setattr(goal, "done", True))
    for name, delay in [("second", 0.02), ("third", 0.02), ("first", 0.01)]:
        driver.call_at(start + delay, lambda name=name: calls.append(name))
    driver.call_at(start, lambda: calls.append("canceled")).cancel()
    assert driver.run_until(goal, TIMEOUT)
    assert calls == ["first", "second", "third"]
    assert driver.now() >= start + 0.03


def test_a_wait_gives_up_no_sooner_than_its_timeout_and_sleeps_meanwhile(driver):
    start, rounds = driver.now(), driver.round
    assert not driver.run_until(SimpleNamespace(done=False), 0.2)
    assert driver.now() >= start + 0.2
    assert driver.round - rounds < 2000


class SlowToWake:
    """A peer on a clock of its own. It answers in 10 us if it still polls, and else needs 300 us to wake."""

    def __init__(self, driver):
        self.clock, self.due, self.polls_until, self.done, self.slept = 0.0, 0.0, -1.0, False, False
        driver.add_poller(self.poll, self.arm)

    def ask(self):
        self.done = self.slept = False
        self.due = self.clock + (10e-6 if self.clock <= self.polls_until else 300e-6)
        self.polls_until = self.due + 100e-6

    def poll(self):
        self.clock += 1e-7
        self.done = self.clock >= self.due
        return self.done

    def arm(self):
        self.clock, self.slept = self.due + 300e-6, True  # we are as slow to wake
        return False


@pytest.mark.parametrize("with_others", [False, True])
def test_peers_that_are_slow_to_wake_do_not_sleep_at_every_message_for_ever(driver, monkeypatch, with_others):
    peer, sleeps = SlowToWake(driver), []
    for module in "selector_driver", "waiting":
        monkeypatch.setattr(f"pyucp.drivers.{module}.monotonic", lambda: peer.clock)
    for _ in range(40):
        peer.ask()
        assert driver.run_until(peer, TIMEOUT, [driver] * with_others)
        sleeps.append(peer.slept)
    assert sleeps == [True] * 16 + [False] * 24


def test_a_callback_that_asks_for_itself_runs_once_a_round(driver):
    calls = []

    def again():
        calls.append(driver.round)
        driver.call_soon(again)

    driver.call_soon(again)
    assert all(driver.progress() for _ in range(3))
    assert len(calls) == len(set(calls)) == 3


def test_an_interrupted_callback_is_called_again(driver):
    calls = []

    def interrupted_once():
        calls.append(None)
        if len(calls) == 1:
            raise KeyboardInterrupt

    driver.call_soon(interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        driver.progress()
    driver.progress()
    assert (len(calls), driver.progress()) == (2, 0)


def test_a_watch_reports_each_direction_until_it_is_ended(driver, sockets):
    (ours, theirs), calls = sockets, []
    driver.watch(ours.fileno(), lambda: calls.append("read"))
    assert driver.progress() == 0
    theirs.send(b"x")
    driver.progress()
    driver.watch(ours.fileno(), None, lambda: calls.append("write"))
    driver.progress()
    driver.watch(ours.fileno(), None)
    assert (driver.progress(), calls) == (0, ["read", "write"])


def test_a_callback_may_end_a_watch_that_is_ready_in_the_same_round(driver, sockets):
    calls = []

    def end_both():
        calls.append(None)
        for sock in sockets:
            driver.watch(sock.fileno(), None)

    for sock in sockets:
        sock.send(b"x")
        driver.watch(sock.fileno(), end_both, end_both)
    driver.progress()
    assert len(calls) == 1


@pytest.mark.parametrize(
    "missing",
    [["epoll", "EpollSelector"], ["epoll", "EpollSelector", "poll", "PollSelector", "sendmsg", "recvmsg_into"]],
    ids=["no epoll", "only select, send and recv"],
)
def test_messages_move_and_waits_sleep_on_a_plainer_system(missing):
    with Child(programs.exchange_without, missing) as child:
        assert child.hear() is True
        assert child.hear() < 0.1  # seconds of CPU, in a wait three times as long
        child.finish()


class Source:
    """A socket whose every byte ends one wait."""

    def __init__(self, driver):
        self.driver, self.done = driver, False
        self.ours, self.theirs = socket.socketpair()
        self.ours.setblocking(False)
        driver.watch(self.ours.fileno(), self.read)

    def read(self):
        try:
            self.done = bool(self.ours.recv(1))
        except BlockingIOError:
            return False
        return True

    def stir(self):
        self.done = False
        self.theirs.send(b"x")

    def exchange(self, count):
        for _ in range(count):
            self.stir()
            assert self.driver.run_until(self, TIMEOUT)


@pytest.fixture
def sources(driver):
    """The first is favored."""
    favored, other = Source(driver), Source(driver)
    favored.exchange(100)
    assert driver._hot.direct_waits or driver._hot.unregistered or driver.poller_fd is None
    yield favored, other
    for source in favored, other:
        driver.watch(source.ours.fileno(), None)
        source.ours.close()
        source.theirs.close()


def test_a_favored_source_starves_neither_another_nor_a_timer(driver, sources):
    (favored, other), rung = sources, []
    other.stir()
    driver.call_at(driver.now(), lambda: rung.append(True))
    favored.exchange(17)
    assert other.done
    assert rung
    favored.exchange(100)
    other.exchange(1)


def test_one_round_finds_the_input_of_a_favored_source(driver, sources):
    sources[0].stir()
    assert driver.progress()
    assert sources[0].done


def test_a_favored_source_ends_a_sleep(driver, sources):
    favored = sources[0]
    favored.done = False
    later = threading.Timer(0.05, favored.stir)
    later.start()
    assert driver.run_until(favored, TIMEOUT)
    later.join()


def test_a_favored_source_stirs_the_descriptor_of_an_armed_driver(driver, sources):
    if driver.poller_fd is None:
        pytest.skip("no one descriptor stands for many here")
    fd = driver.fileno()
    assert driver.arm()
    sources[0].stir()
    assert select.select([fd], [], [], TIMEOUT)[0]


def test_a_favored_source_is_not_asked_once_its_watch_has_ended(driver, sources):
    favored = sources[0]
    driver.watch(favored.ours.fileno(), None)
    favored.stir()
    assert not driver.run_until(favored, 0.01)
