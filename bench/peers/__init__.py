"""The implementations that are timed, ours among them, behind the same calls."""
