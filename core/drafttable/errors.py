"""The errors that reach a user as one message, without a traceback."""


class DraftTableError(Exception):
    """Something could not be done. The message names the cause."""


class InputError(DraftTableError, ValueError):
    """A file, flag or field is wrong. The message names the place and the cause."""
