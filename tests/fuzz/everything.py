"""Every fuzz target, by name."""

from tests.fuzz import dask, files, formats, frames, launcher, transports

TARGETS = frames.TARGETS | transports.TARGETS | formats.TARGETS | files.TARGETS | launcher.TARGETS | dask.TARGETS
