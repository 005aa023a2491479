"""Rendezvous: announce a message, and move its data only once the receiver has a buffer for it."""
