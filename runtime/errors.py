"""The errors that users see. Each message is one line: the cause and, where there is one, the remedy."""

NOT_FINITE = "the model's output is not finite"


class EdgeError(Exception):
    """A job cannot be done."""


class InputError(EdgeError, ValueError):
    """One image or question is unusable. Other inputs are not affected."""


class DamagedError(EdgeError):
    """A bundle's files are not what export wrote."""


class UnavailableError(EdgeError):
    """This machine lacks the hardware or the package that a backend or feed needs."""


def one_line(error: BaseException) -> str:
    """The gist of any library's exception."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
