"""The error that the command line shows as one line."""


class UserError(Exception):
    """A mistake that the user can put right. The message names the cause and the remedy."""
