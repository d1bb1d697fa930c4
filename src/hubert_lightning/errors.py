"""The error that the command line shows as one line."""


class UserError(Exception):
    """A mistake that the user can put right. The message names the cause and the remedy."""


def require_seed(seed: int) -> None:
    if not 0 <= seed < 1 << 63:
        raise UserError(f"A seed must be a whole number from 0 to 2^63 - 1, not {seed}.")
