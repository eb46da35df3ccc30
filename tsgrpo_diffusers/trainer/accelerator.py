"""Setting up accelerate."""

import os

from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState
from accelerate.tracking import get_available_trackers

from .grpo_config import GRPOLowLightConfig


def create_accelerator(args: GRPOLowLightConfig) -> Accelerator:
    """Return an accelerator with the precision, device and trackers of `args`.

    Raises:
        ValueError: If a tracker is not installed, or the launch configuration is not supported.
    """
    installed_trackers = {str(tracker) for tracker in get_available_trackers()}
    for tracker in args.report_to:
        if isinstance(tracker, str) and tracker not in installed_trackers:
            raise ValueError(
                f"`report_to` names {tracker!r}, which is not installed or not one of accelerate's trackers."
            )
    # As in transformers: the state is a singleton, and would otherwise keep an earlier trainer's precision.
    AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = Accelerator(
        mixed_precision="bf16" if args.bf16 else "fp16" if args.fp16 else None,
        cpu=args.use_cpu,
        log_with=list(args.report_to) or None,
        project_dir=args.output_dir,
    )
    if accelerator.mixed_precision == "fp16" and accelerator.device.type == "cpu":
        raise ValueError("`fp16` needs a GPU. On a CPU, use `bf16` or neither.")
    if accelerator.distributed_type in (DistributedType.DEEPSPEED, DistributedType.FSDP, DistributedType.MEGATRON_LM):
        raise ValueError(f"{accelerator.distributed_type.value} is not supported. Use plain data parallelism.")
    if int(os.environ.get("WORLD_SIZE", accelerator.num_processes)) != accelerator.num_processes:
        raise ValueError(
            f"{os.environ['WORLD_SIZE']} processes were launched, but they are not connected, and each would train "
            "its own model. On CPUs, set ACCELERATE_USE_CPU=true."
        )
    return accelerator
