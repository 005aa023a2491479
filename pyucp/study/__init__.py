"""Seeing the protocol: traces as diagrams, exports and profiles."""

__all__: list[str] = []
