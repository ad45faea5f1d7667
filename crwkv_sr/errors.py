"""The error that the command line reports in one line."""


class InputError(ValueError):
    """Something the user can put right: a bad file, option or argument. The message names it."""
