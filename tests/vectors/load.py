"""Bytes captured from real libucp over tcp, each with the fields that it holds."""

import json
from pathlib import Path


def records(kind):
    """(libucp version, record) for each record of a kind, such as "worker_address" or "frame"."""
    for path in sorted(Path(__file__).parent.glob("tcp-*.json")):
        capture = json.loads(path.read_text(encoding="utf-8"))
        for record in capture["vectors"]:
            if record["kind"] == kind:
                yield capture["libucp"], record
