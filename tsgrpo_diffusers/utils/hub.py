"""What every call to the Hugging Face Hub needs."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from .errors import summarize_error

MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000
"""`poll` takes its timeout as a 32-bit number of milliseconds."""
LOGIN_ADVICE = "Run `hf auth login`, or set HF_TOKEN."

_timeout_lock = threading.Lock()
_saved_timeouts: list[int] = []


@contextmanager
def limit_hub_timeout() -> Iterator[None]:
    """Cap HF_HUB_ETAG_TIMEOUT during the block.

    Behind a mirror it is often set to years, which overflows in the client and overrides the client's argument.
    """
    with _timeout_lock:
        _saved_timeouts.append(constants.HF_HUB_ETAG_TIMEOUT)
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        with _timeout_lock:
            constants.HF_HUB_ETAG_TIMEOUT = _saved_timeouts.pop()


def is_hub_id(name: object) -> bool:
    """Return whether `name` has the form `owner/name` and is not a path that exists."""
    if not isinstance(name, str) or name.count("/") != 1 or os.path.exists(name):
        return False
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def describe_hub_error(error: BaseException) -> str:
    """Return the cause of a failed request. The first line of the client's message holds only the status code."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, GatedRepoError):
            return f"the repository is gated. Request access on its page. {LOGIN_ADVICE}"
        if isinstance(cause, RepositoryNotFoundError):
            return f"the repository does not exist, or is private. {LOGIN_ADVICE}"
        if isinstance(cause, RevisionNotFoundError):
            return "the repository has no such `revision`."
        cause = cause.__cause__
    return " ".join(filter(None, [summarize_error(error), getattr(error, "server_message", None)]))
