"""Device selection."""

import torch


def select_device(name: str | None = None) -> torch.device:
    """Return the device called `name`, or by default the accelerator if there is one.

    Raises:
        ValueError: If `name` is not a device of this machine.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(f"Expected `device` to be cpu, cuda, cuda:N or mps, got {name!r}.") from None
    is_accelerator = accelerator is not None and accelerator.type == device.type
    if device.type != "cpu" and not (is_accelerator and (device.index or 0) < torch.accelerator.device_count()):
        raise ValueError(f"This machine has no {name} device.")
    return device


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is a failed allocation. On a CPU, torch raises a plain `RuntimeError`."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
