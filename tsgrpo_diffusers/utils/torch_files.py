"""The one loader of files written by `torch.save`. It never runs a file's code."""

import argparse
import pickle
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

# Files from before torch 1.6 are a series of pickles, and the first holds this number.
_LEGACY_HEADER = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)
_torch_load = torch.load
_override_lock = threading.RLock()


class TorchFileError(ValueError):
    """A torch file that is damaged, or cannot be loaded safely."""


def load_torch_file(path: Path) -> Any:
    """Load tensors and plain settings onto the CPU.

    Raises:
        TorchFileError: If the file is damaged, holds code, or is in the format from before torch 1.6.
    """
    damaged_message = f"{path} is truncated, damaged or not a PyTorch file."
    with path.open("rb") as file, torch.serialization.safe_globals([argparse.Namespace]):
        if file.read(len(_LEGACY_HEADER)) == _LEGACY_HEADER:
            raise TorchFileError(
                f"{path} is in the format from before PyTorch 1.6, which cannot be loaded safely. If you trust it, "
                "convert it with `torch.save(torch.load(path, weights_only=False), new_path)`."
            )
        try:
            with zipfile.ZipFile(path) as archive:
                is_intact = archive.testzip() is None  # torch does not verify the archive's checksums.
            file.seek(0)
            if is_intact:
                return _torch_load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:  # torch's own message advises an unsafe load.
            raise TorchFileError(
                f"{path} holds more than tensors and plain settings. It could hold code, so it was not loaded."
            ) from error
        except Exception as error:  # A damaged archive or pickle raises many exception types.
            raise TorchFileError(damaged_message) from error
    raise TorchFileError(damaged_message)


@contextmanager
def enforce_safe_loading() -> Iterator[None]:
    """Route `torch.load` through `load_torch_file` during the block, for libraries that unpickle without limits."""

    def load(f: Any, *args: Any, **kwargs: Any) -> Any:
        return load_torch_file(Path(f if isinstance(f, str | Path) else f.name))

    with _override_lock:
        previous_load, torch.load = torch.load, load
        try:
            yield
        finally:
            torch.load = previous_load
