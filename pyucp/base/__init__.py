"""What every layer stands on: statuses, errors, settings, trace events and drivers."""
