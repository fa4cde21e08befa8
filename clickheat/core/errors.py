"""The exception for errors that the user can correct."""


class ClickheatError(ValueError):
    """An error in the user's input or options. The message gives the cause and the remedy, and the command exits 2."""
