"""Control over optional imports."""

import gc
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any


class MissingExtraError(ValueError):
    """A feature needs a package that is not installed. The message gives the install command."""


def import_extra(module_name: str, extra: str) -> Any:
    """Import and return a module that the package extra `extra` installs.

    Raises:
        MissingExtraError: If the module is not installed.
    """
    try:
        return import_module(module_name)
    except ImportError as error:
        command = f'pip install ".[{extra}]"'
        raise MissingExtraError(
            f"`{module_name}` is not installed. In a clone of the project, run {command}"
        ) from error


@contextmanager
def hide_modules(*names: str) -> Iterator[None]:
    """Make the modules `names` appear to be absent during the block, except those that are already imported."""
    modules: dict[str, Any] = sys.modules
    hidden_names = set(names) - modules.keys()
    modules |= dict.fromkeys(hidden_names)
    try:
        yield
    finally:
        for name in hidden_names:
            del modules[name]


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cyclic garbage collector during the block. Imports create many objects, and free almost none."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def import_bitsandbytes_offline() -> None:
    """Import bitsandbytes, if it is installed, without network access.

    pyiqa installs it and diffusers then imports it. On a CPU with bfloat16, that import asks the Hub for a 4-bit
    kernel, and logs a warning if it gets none.
    """
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with hide_modules("kernels"):
            import_module("bitsandbytes")
    finally:
        logger.disabled = was_disabled
