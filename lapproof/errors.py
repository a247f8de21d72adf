"""`InputError`, the one error that is the user's to fix."""


class InputError(Exception):
    """Bad input. The message names the file, the cause and the remedy, and is shown with no traceback."""
