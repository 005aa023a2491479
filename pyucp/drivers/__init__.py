"""Drivers: what gives a worker its time, its descriptors and its waits."""
