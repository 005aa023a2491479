"""One-sided operations on a peer's mapped memory: put, get and atomics."""
