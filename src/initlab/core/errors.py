"""Errors that are shown to the user as a message, without a traceback."""


class InputError(ValueError):
    """A setting, an argument or a file is invalid. The message names the cause."""


def require(condition: object, message: str) -> None:
    """Raise `InputError(message)` unless `condition` is true."""
    if not condition:
        raise InputError(message)


def format_error(error: BaseException) -> str:
    """Return the message of `error`, prefixed by its type unless it is an `InputError`."""
    if isinstance(error, InputError):
        return str(error)
    return f"{type(error).__name__}: {error}"
