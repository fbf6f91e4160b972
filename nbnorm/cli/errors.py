class UsageError(Exception):
    """The command cannot be carried out. Its message is for the user, and needs no traceback."""
