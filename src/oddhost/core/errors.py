"""Exceptions and warnings that users can act on. The command line prints each as one line, without a traceback."""


class OddhostError(ValueError):
    """An argument, setting or input is invalid. The message gives the reason."""


class InputError(OddhostError):
    """A file or another source of input cannot be read.

    Parameters
    ----------
    source : str
        Path or URL of the input.
    cause : str
        What is wrong and, where possible, how to fix it.
    line : int or None, default=None
        One-based line number (for Parquet, row number), if the error has a location.

    Attributes
    ----------
    source : str
        Path or URL of the input.
    cause : str
        The message, without the source and line.
    line : int or None
        One-based line number, if known.
    """

    def __init__(self, source: str, cause: str, line: int | None = None) -> None:
        super().__init__(source, cause, line)
        self.source = source
        self.cause = cause
        self.line = line

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}" if self.line is None else f"{self.source}:{self.line}: {self.cause}"


class InputWarning(UserWarning):
    """Part of the input was skipped or merged. The rest is usable."""


class NotFoundError(OddhostError):
    """The requested host, incident or verdict does not exist."""


class UnavailableError(OSError):
    """The service's database is unreachable, or an operation timed out. A retry may succeed."""
