"""The optimizer and its learning rate schedule."""

from typing import Any

import torch
from torch.optim import Optimizer
from transformers import get_scheduler

from .grpo_config import DEFAULT_LEARNING_RATE, DEFAULT_LORA_LEARNING_RATE, GRPOLowLightConfig
from .policy import Policy


def get_learning_rate(args: GRPOLowLightConfig, policy: Policy) -> float:
    """Return `args.learning_rate`, or the default for this kind of policy."""
    default = DEFAULT_LORA_LEARNING_RATE if policy.is_lora else DEFAULT_LEARNING_RATE
    return default if args.learning_rate is None else args.learning_rate


def create_optimizers(
    args: GRPOLowLightConfig,
    policy: Policy,
    max_steps: int,
    optimizers: tuple[Optimizer | None, Any],
    optimizer_cls_and_kwargs: tuple[type[Optimizer], dict[str, Any]] | None,
) -> tuple[Optimizer, Any]:
    """Return the user's optimizer and schedule, with AdamW and the schedule of `args` where they are `None`.

    Raises:
        ValueError: If the user's optimizer does not hold the trainable parameters.
    """
    optimizer, lr_scheduler = optimizers
    if optimizer is None:
        default_kwargs: dict[str, Any] = {"weight_decay": args.weight_decay, "fused": True}
        optimizer_class, kwargs = optimizer_cls_and_kwargs or (torch.optim.AdamW, default_kwargs)
        kwargs = {"lr": get_learning_rate(args, policy), **kwargs}
        optimizer = optimizer_class(policy.parameters, **kwargs)
    elif not {parameter for group in optimizer.param_groups for parameter in group["params"]} & set(policy.parameters):
        raise ValueError(
            "The optimizer in `optimizers` holds none of the trainable parameters. Create it from the UNet of the "
            "pipeline that is passed as `model`, or with LoRA pass `optimizer_cls_and_kwargs` instead."
        )
    if lr_scheduler is None:
        name = "constant_with_warmup" if args.lr_scheduler_type == "constant" else args.lr_scheduler_type
        lr_scheduler = get_scheduler(name, optimizer, args.warmup_steps, max_steps)
    return optimizer, lr_scheduler
