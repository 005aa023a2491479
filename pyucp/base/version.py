"""The release of pyucp."""

__version__ = "0.1.0"
