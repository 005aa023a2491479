"""What is public is promised for ever."""

import importlib
import inspect
import pickle

import pytest

import pyucp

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

PROMISED = {
    "pyucp": {*ERRORS, "UcpError", "Status", "TAG_MASK_FULL", "wait_all", "wait_any"}
    | {"Context", "Worker", "Endpoint", "Request", "Promise", "Message", "TagInfo"},
    "pyucp.cluster": {"ANY", "World", "join"},
    "pyucp.testing": {"Deadlock", "Simulation"},
    "pyucp.transports": {"Channel", "Device", "Driver", "Interface", "Transport"},
}


@pytest.mark.parametrize("package", PROMISED)
def test_the_promised_names_are_exported_and_every_export_is_documented(package):
    module = importlib.import_module(package)
    assert PROMISED[package] <= set(module.__all__)
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value) or inspect.isfunction(value):
            assert inspect.getdoc(value), name


def test_the_top_package_shows_no_class_or_function_of_ours_that_it_does_not_export():
    ours = {name for name, value in vars(pyucp).items() if getattr(value, "__module__", "").startswith("pyucp.")}
    assert ours <= set(pyucp.__all__)
    with pytest.raises(AttributeError, match="Contxet"):
        _ = pyucp.Contxet


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_has_libucps_status_and_survives_a_process_pool(name):
    status, builtin = ERRORS[name]
    error = pickle.loads(pickle.dumps(getattr(pyucp, name)("the cause")))
    assert isinstance(error, pyucp.UcpError)
    assert isinstance(error, builtin)
    assert (error.status, str(error)) == (status, "the cause")
