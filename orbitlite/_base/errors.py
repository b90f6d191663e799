"""The base class of the errors of saving and resuming, which several packages raise."""


class CheckpointError(RuntimeError):
    """A checkpoint or a weights file cannot be written or loaded. The message gives the remedy.

    The error is also an `OSError` if the file system refused, a `FloatingPointError` if a variable
    held NaN or a new infinity at a save, and a `ValueError` if intact files do not fit the program
    or its data.
    """
