"""What every command shares."""

import subprocess
import sys
import sysconfig
from pathlib import Path

from click.testing import CliRunner

from pyucp.base.version import __version__
from pyucp.cli import COMMANDS, main
from tests.cluster.jobs import LIMIT, command, environment


def test_the_script_and_the_module_are_one_command():
    script = Path(sysconfig.get_path("scripts"), "pyucp")
    by_script = subprocess.run([script, "--help"], env=environment(), capture_output=True, text=True, timeout=LIMIT)
    by_module = command("--help")
    assert (by_script.returncode, by_script.stdout) == (0, by_module.stdout)
    assert all(f"\n  {name} " in by_module.stdout for name in COMMANDS)


def test_version():
    assert CliRunner().invoke(main, ["--version"]).stdout == f"pyucp {__version__}\n"


def test_an_unknown_command_is_wrong_usage():
    result = CliRunner().invoke(main, ["__init__"])
    assert result.exit_code == 2
    assert "No such command" in result.stderr


def test_an_error_is_one_line_and_status_1():
    result = command("info", "-c", env={"UCX_RNDV_THRESH": "8KiB"})
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert line.startswith("Error: UCX_RNDV_THRESH=8KiB, from the environment")


def test_a_slip_in_the_settings_is_one_plain_line():
    result = command("info", "-c", env={"UCX_RNDV_TRESH": "8k"})
    assert result.returncode == 0
    (line,) = result.stderr.splitlines()
    assert line.startswith("Warning: UCX_RNDV_TRESH")
    assert "UCX_RNDV_THRESH" in line


def test_a_command_does_not_import_the_others():
    program = "import sys; from pyucp.cli import main; main(['info', '-v'], standalone_mode=False); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=LIMIT).split()
    assert "pyucp.cli.info" in modules
    assert not {"pyucp.cli.run", "pyucp.cli.perftest", "rich"} & set(modules)
