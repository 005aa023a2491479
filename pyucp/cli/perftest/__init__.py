"""`pyucp perftest`: UCX's `ucx_perftest`, and a peer of it, which measures through pyucp's public API.

`command` parses the flags, `session` runs one side of a test, `catalog` lists the tests, `traffic` and
`one_sided` hold their operations and `patterns` their loops. `block` and `control` are the stock program's
side protocol; `meter`, `report`, `sweep` and `plot` take the figures and show them.
"""

from pyucp.cli.perftest.command import perftest

__all__ = ["perftest"]
