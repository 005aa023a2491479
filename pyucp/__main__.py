"""`python -m pyucp` is the `pyucp` command."""

from pyucp.cli import main

if __name__ == "__main__":
    main(prog_name="pyucp")
