"""Datatypes: how a user's buffer is seen as a run of bytes."""
