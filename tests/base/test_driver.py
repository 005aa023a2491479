"""The driver for real descriptors and real time."""

import socket
from types import SimpleNamespace

import pytest

from pyucp.base.selector_driver import SelectorDriver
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
