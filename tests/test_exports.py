"""What is public is promised for ever."""

import importlib
import inspect
import pickle
import subprocess
import sys

import pytest

import pyucp
from tests import public_api

ERRORS = {
    "Busy": (-15, Exception),
    "Canceled": (-16, Exception),
    "ConfigError": (-5, ValueError),
    "ConnectionReset": (-25, ConnectionError),
    "InvalidParam": (-5, ValueError),
    "MessageTruncated": (-9, Exception),
    "NoMemory": (-4, Exception),
    "ProtocolError": (-3, Exception),
    "Rejected": (-23, Exception),
    "Unreachable": (-6, ConnectionError),
    "Unsupported": (-22, Exception),
}


def test_the_public_names_signatures_and_flags_are_those_listed():
    listed = public_api.LISTING.read_text(encoding="utf-8").splitlines()
    current = public_api.current_listing().splitlines()
    assert [line for line in listed if line not in current] == [], "these were promised"
    assert [line for line in current if line not in listed] == [], "to promise these: python -m tests.public_api"


@pytest.mark.parametrize("package", public_api.PACKAGES)
def test_every_export_is_documented(package):
    module = importlib.import_module(package)
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value) or inspect.isfunction(value):
            assert inspect.getdoc(value), name


def test_the_top_package_shows_no_class_or_function_of_ours_that_it_does_not_export():
    ours = {name for name, value in vars(pyucp).items() if getattr(value, "__module__", "").startswith("pyucp.")}
    assert ours <= {*pyucp.__all__, "__getattr__", "__dir__"}
    with pytest.raises(AttributeError, match="Contxet"):
        _ = pyucp.Contxet


def test_a_name_is_loaded_on_first_use_and_the_collector_is_left_alone():
    """Another thread may be switching the collector too, or forking."""
    program = """if True:
        import gc, pickle, sys, pyucp
        assert "pyucp.core.context" not in sys.modules and "Context" in dir(pyucp)
        seen = set()
        sys.addaudithook(lambda event, _: event == "import" and seen.add(gc.isenabled()))
        from pyucp import *
        from pyucp.cluster import *
        assert pickle.loads(pickle.dumps([Context, World])) == [pyucp.Context, pyucp.cluster.World]
        assert seen == {True}
    """
    subprocess.run([sys.executable, "-c", program], check=True, timeout=90)


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_has_libucps_status_and_survives_a_process_pool(name):
    status, builtin = ERRORS[name]
    error = pickle.loads(pickle.dumps(getattr(pyucp, name)("the cause")))
    assert isinstance(error, pyucp.UcpError)
    assert isinstance(error, builtin)
    assert (error.status, str(error)) == (status, "the cause")
