"""Raises an exception in the stack where a signal handler could: as a function starts and as a built-in returns."""

import contextlib
import functools
import gc
import inspect
import sys
from pathlib import Path

import pyucp

_PACKAGE = Path(pyucp.__file__).parent


class Struck(KeyboardInterrupt):
    pass


class Striker:
    """In each `with` block it strikes at the first place that is not in `met`, or at every `stride`-th such.

    Places differ by their two callers too, and a first visit differs from the later ones.
    `only` keeps it to some folders and files of the package.
    """

    def __init__(self, stride, met, only=("",)):
        self.strikes = 0
        self.where = None  # of the last block's strike, if it had one
        self._stride = stride
        self._met = met
        self._only = only

    def __enter__(self):
        self.where, self._visits = None, set()
        gc.disable()  # a finalizer would swallow the exception
        sys.setprofile(self._watch)

    def __exit__(self, kind, exception, traceback):
        sys.setprofile(None)
        gc.enable()
        assert kind is not None or self.where is None, f"the exception was swallowed {self.where}"
        return kind is Struck

    def _watch(self, frame, event, argument):
        code = frame.f_code
        if (event != "call" and event != "c_return") or not _is_struck(code.co_filename, code.co_flags, self._only):
            return
        if code.co_name == "view":  # of a tag entry, which the simulated device reads
            return
        frames = frame, caller, outer = frame, frame.f_back, frame.f_back.f_back
        place = id(frame.f_code), frame.f_lasti, id(caller.f_code), caller.f_lasti, id(outer.f_code), outer.f_lasti
        visit = place, place in self._visits
        self._visits.add(place)
        if visit in self._met:
            return
        self._met.add(visit)
        if len(self._met) % self._stride == 0:
            self.strikes += 1
            self.where = f"at {event} in " + " < ".join(f"{each.f_code.co_qualname}:{each.f_lineno}" for each in frames)
            raise Struck


def strikes(stride):
    """Gives one striker for each play, until it has nowhere left."""
    striker = Striker(stride, set())
    yield striker
    while striker.where:
        yield striker
    assert striker.strikes


@contextlib.contextmanager
def noting(striker):
    try:
        yield
    except Exception as error:
        error.add_note(f"struck {striker.where}")
        raise


@functools.cache
def _is_struck(file, flags, only):
    """A generator that is being collected would swallow it. A simulation stands for hardware, which has no Ctrl-C."""
    spared = (_PACKAGE / "testing", _PACKAGE / "transports" / "simulated")
    path = Path(file)
    chosen = any(path.is_relative_to(_PACKAGE / part) for part in only)
    return chosen and not any(map(path.is_relative_to, spared)) and not flags & inspect.CO_GENERATOR
