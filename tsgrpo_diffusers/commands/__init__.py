"""The `tsgrpo` command. Each subcommand imports what it needs only after it has parsed its arguments."""

import argparse
import io
import os
import sys
from collections.abc import Callable, Sequence
from importlib import import_module

from .. import __version__
from ..utils.imports import hide_modules

COMMANDS = {
    "enhance": "brighten photos, camera RAW files and videos",
    "train": "tune a model with GRPO on dark images",
    "evaluate": "score models, or another tool's outputs",
    "analyze": "measure which sampling steps affect a reward",
    "export": "write a compact model as an ONNX graph",
    "convert": "convert the official checkpoint to a diffusers directory",
    "pretrain": "train the compact model from well-lit images",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="tsgrpo", description="Brighten dark photos with a diffusion model.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    # torch reads this at its first allocation. Huge pages reduce page faults and peak memory on large images.
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # No subcommand uses bitsandbytes, which diffusers would take a second to import.
    with hide_modules("bitsandbytes"):
        return run_with_error_reporting(
            lambda: import_module(f".{command}", __name__).run(argv[1:]), f"tsgrpo {command}"
        )


def run_with_error_reporting(function: Callable[[], int | None], program_name: str) -> int:
    """Call a program's main function, print a user's error without a traceback, and return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # Redirected output on Windows cannot encode every character.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return function() or 0
    except (ValueError, OSError) as error:
        print(f"{program_name}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interruption:
        print(f"Interrupted. {interruption}", file=sys.stderr)
        return 130
