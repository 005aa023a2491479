"""What to say when an optional dependency is not installed."""


def missing_hypothesis(cause: ModuleNotFoundError) -> ModuleNotFoundError:
    return ModuleNotFoundError(
        f"this part of pyucp.testing needs Hypothesis ({cause}). Install the testing extra, from pyucp's"
        " source tree: pip install '/path/to/pyucp[testing]'",
        name=cause.name,
    )
