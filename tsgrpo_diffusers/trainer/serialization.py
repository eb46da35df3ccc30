"""Saving and restoring a policy's weights."""

from pathlib import Path

from peft.utils import set_peft_model_state_dict
from safetensors.torch import load_file, save_file

from ..loaders.lora import get_adapter_state
from ..loaders.model_files import ADAPTER_FILE, BASE_DIRECTORY, UNET_FILE, write_model_files
from .policy import Policy

REFERENCE_FILE = "reference.safetensors"


def save_policy(policy: Policy, directory: Path, *, is_public: bool = False) -> None:
    """Write the whole model, or the adapter and the record of its base. `is_public` omits a local path from that."""
    if not policy.is_lora:
        policy.pipeline.save_pretrained(directory)
        return
    with write_model_files(directory) as staging_path:
        policy.pipeline.save_lora_weights(staging_path, *get_adapter_state(policy.unet))
        (policy.base.remove_local_path() if is_public else policy.base).write(staging_path)
        if policy.embeds_base:
            with policy.use_reference():
                policy.pipeline.save_pretrained(staging_path / BASE_DIRECTORY)


def save_reference(policy: Policy, directory: Path) -> None:
    """Write the frozen UNet of a whole-model run, which a resumed run needs."""
    if not policy.is_lora:
        state_dict = {name: tensor.contiguous() for name, tensor in policy.frozen_unet.state_dict().items()}
        save_file(state_dict, directory / REFERENCE_FILE)


def load_policy_weights(policy: Policy, directory: Path) -> None:
    """Restore the trainable weights from a checkpoint, and the frozen UNet of a whole-model run."""
    if policy.is_lora:
        state_dict = load_file(directory / ADAPTER_FILE)
        set_peft_model_state_dict(
            policy.unet, {name.removeprefix("unet."): tensor for name, tensor in state_dict.items()}
        )
    else:
        policy.unet.load_state_dict(load_file(directory / UNET_FILE))
        policy.frozen_unet.load_state_dict(load_file(directory / REFERENCE_FILE))
