"""Tracing: the events that a worker emits, and the file that stores them."""
