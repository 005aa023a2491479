"""See `pyucp.cluster`."""
