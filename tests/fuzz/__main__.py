"""Runs the fuzz targets under atheris (`pip install atheris`), one process at a time.

    python -m tests.fuzz [--seconds 20] [TARGET...]

What each has learnt stays in --folder for the next run, and so does any input that it fails on.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
from pathlib import Path


def fuzz(name, seconds, folder):
    import atheris

    with atheris.instrument_imports(include=["pyucp"], enable_loader_override=False):
        from tests.fuzz.everything import TARGETS
        from tests.fuzz.target import MOST_SECONDS

    logging.getLogger("pyucp").setLevel(logging.ERROR)
    (corpus := folder / name).mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(TARGETS[name].samples()):
        (corpus / f"sample-{number}").write_bytes(sample)
    limits = [f"-max_total_time={seconds}", f"-timeout={2 * MOST_SECONDS}", "-rss_limit_mb=1024"]
    atheris.Setup([name, str(corpus), f"-artifact_prefix={corpus}-", *limits], TARGETS[name].feed)
    atheris.Fuzz()


def fuzz_each(names, seconds, folder):
    from tests.fuzz.everything import TARGETS

    if unknown := set(names) - set(TARGETS):
        sys.exit(f"there is no target {unknown.pop()}; there are {', '.join(TARGETS)}")
    failed = False
    for name in names or TARGETS:
        command = [sys.executable, "-m", "tests.fuzz", "--here", f"--seconds={seconds}", f"--folder={folder}", name]
        run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        lines = [line for line in run.stdout.splitlines() if not line.startswith(("INFO", "#"))]
        print(f"{name}:", "\n".join(lines[-40:]) if run.returncode else lines[-1], flush=True)
        failed |= bool(run.returncode)
    sys.exit(failed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="TARGET")
    parser.add_argument("--seconds", type=int, default=20, help="for each target")
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir(), "pyucp-fuzz"))
    parser.add_argument("--here", action="store_true", help="run one target in this process, with libFuzzer's output")
    options = parser.parse_args()
    if options.here:
        fuzz(options.names[0], options.seconds, options.folder)
    fuzz_each(options.names, options.seconds, options.folder)
