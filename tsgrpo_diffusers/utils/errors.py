"""Error messages from other libraries' exceptions."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of the error's message, or its type if it has none."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
