"""`pyucp perftest`: UCX's `ucx_perftest`, and a peer of it, built on pyucp's public API alone.

`command` parses the flags, `session` runs one side of a test, `catalog` lists the tests and `traffic`
holds their loops. `block` and `channel` are the stock program's side protocol; `meter` and `report`
take the figures and print them.
"""

from pyucp.cli.perftest.command import perftest

__all__ = ["perftest"]
