"""Streams: an ordered run of bytes in each direction of an endpoint, with no message boundaries."""
