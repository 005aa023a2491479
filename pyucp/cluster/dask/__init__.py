"""Dask's `pyucp://` addresses. Dask finds the backend by its entry point; nothing here is imported by pyucp.

backend.py  addresses, connecting and listening
comm.py     Dask's messages, as frames
pipe.py     frames over one endpoint
layout.py   how the frames of a message are listed
hub.py      the one worker that all pipes of an event loop share
"""
