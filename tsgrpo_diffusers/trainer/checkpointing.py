"""The format of `checkpoint-N`: a loadable model, and the state that resuming needs.

No random state is stored. The window, the data order and all noise are functions of the seed and the step.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..loaders.base_model import BaseModel
from ..loaders.fingerprints import compute_fingerprint
from ..loaders.lora import read_adapter_file
from ..loaders.model_files import ADAPTER_FILE, FORMAT_VERSION, UNET_FILE
from ..utils.filesystem import list_files
from ..utils.torch_files import load_torch_file
from .grpo_config import GRPOLowLightConfig
from .policy import Policy
from .serialization import load_policy_weights, save_policy, save_reference

STATE_FILE = "trainer_state.json"
OPTIMIZER_FILE = "optimizer.pt"

# A resumed run may change these, since they do not affect what a step computes. It inherits the first group.
_SCHEDULE_FIELDS = (
    *("max_steps", "num_train_epochs", "max_minutes", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("reward_batch_size", "gradient_checkpointing", "logging_steps", "eval_strategy", "eval_steps"),
    *("save_strategy", "save_steps", "save_total_limit", "load_best_model_at_end"),
)
_RESUME_EXEMPT_FIELDS = {
    *_SCHEDULE_FIELDS,
    *("output_dir", "overwrite_output_dir", "use_cpu", "report_to", "run_name", "log_images_remotely"),
    *("disable_tqdm", "push_to_hub", "hub_model_id", "hub_private_repo"),
}
# How format version 1 behaved, in the settings that were added after it.
_VERSION_1_SETTINGS = {
    "max_short_side": None,
    "eval_fraction": 0.0,
    "scale_rewards": "group",
    "epsilon_high": None,
    "lr_scheduler_type": "constant",
    "warmup_steps": 0,
}
_VERSION_1_MAX_STEPS = 140
# The temporary sample images of a version 1 run without a dataset. They no longer exist, so no dataset can match them.
_VERSION_1_SAMPLE_DIGEST = "15 photos, checksum 1b27c7fd"


def get_defining_settings(args: GRPOLowLightConfig) -> dict[str, Any]:
    """Return the fields that a resumed run must share with its checkpoint. They hold no paths."""
    return {name: value for name, value in args.to_dict().items() if name not in _RESUME_EXEMPT_FIELDS}


def get_schedule_settings(args: GRPOLowLightConfig) -> dict[str, Any]:
    """Return the fields that a resumed run inherits unless it specifies them."""
    return {name: getattr(args, name) for name in _SCHEDULE_FIELDS}


@dataclass
class CheckpointState:
    """The content of `trainer_state.json`."""

    global_step: int
    base_model: BaseModel
    settings: dict[str, Any]
    log_history: list[dict[str, Any]]
    schedule_settings: dict[str, Any] = field(default_factory=dict)
    best_metric: float | None = None
    best_global_step: int | None = None
    stateful_callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The attributes of callbacks such as `EarlyStoppingCallback`, by class name."""
    checksums: dict[str, str] = field(default_factory=dict)
    """The SHA-256 digest of each other file."""


def write_checkpoint(
    directory: Path, state: CheckpointState, policy: Policy, optimizer: Any, lr_scheduler: Any
) -> None:
    """Write a checkpoint into an empty directory."""
    save_policy(policy, directory)
    save_reference(policy, directory)
    optimizer_states = {
        "optimizer": optimizer.state_dict(),
        "scaler": optimizer.scaler.state_dict() if optimizer.scaler else None,
        "lr_scheduler": lr_scheduler.state_dict(),
    }
    torch.save(optimizer_states, directory / OPTIMIZER_FILE)
    state.checksums = {name.as_posix(): _compute_checksum(directory / name) for name in list_files(directory)}
    content = json.dumps({"format_version": FORMAT_VERSION, **asdict(state)}, indent=1)
    (directory / STATE_FILE).write_text(content, encoding="utf-8")


class Checkpoint:
    """A stored checkpoint of any format version, verified and migrated to the current one.

    Args:
        directory: Its directory.

    Raises:
        ValueError: If it is damaged, or from a newer release.
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self.state = directory, _read_state(directory)
        for name, checksum in self.state.checksums.items():
            if not (directory / name).is_file() or _compute_checksum(directory / name) != checksum:
                raise ValueError(f"{directory} is damaged: {name} is missing, or has changed since it was saved.")

    def get_inherited_settings(self, args: GRPOLowLightConfig, num_processes: int) -> dict[str, Any]:
        """Return the values for the fields that `args` leaves unspecified."""
        settings = self.state.schedule_settings | self.state.settings
        accumulation_steps = args.gradient_accumulation_steps
        if not args.is_specified("gradient_accumulation_steps"):
            accumulation_steps = settings.get("gradient_accumulation_steps", accumulation_steps)
        batch_size = max(settings["photos_per_step"] // (accumulation_steps * num_processes), 1)
        settings |= {"per_device_train_batch_size": batch_size}
        return {name: value for name, value in settings.items() if name in args.to_dict()}

    def read_lora_config(self) -> LoraConfig | None:
        """Return the configuration of the checkpoint's adapter, or `None` for a whole model."""
        if self.state.settings["lora"] is None:
            return None
        metadata = read_adapter_file(self.directory / ADAPTER_FILE)[1] or {}
        return LoraConfig.from_peft_type(**{name.removeprefix("unet."): value for name, value in metadata.items()})

    def check_settings(self, settings: dict[str, Any]) -> None:
        """Raise `ValueError` with every one of `settings` that contradicts the checkpoint."""
        stored, current = self.state.settings, json.loads(json.dumps(settings))
        differences = [
            f"{name} was {stored[name]}, and is now {value}"
            for name, value in current.items()
            if stored.get(name, value) != value
        ]
        if differences:
            raise ValueError(f"Cannot resume from {self.directory} with other settings: {'; '.join(differences)}.")

    def check_base(self, base: BaseModel) -> None:
        """Raise `ValueError` unless `base` is the model that the run started from, or the checkpoint's own model."""
        stored_base, unet_path = self.state.base_model, self.directory / UNET_FILE
        if unet_path.exists() and base.fingerprint == compute_fingerprint(load_file(unet_path)):
            base = replace(base, fingerprint=stored_base.fingerprint)
        if difference := stored_base.find_difference(base):
            raise ValueError(
                f"{self.directory} started from another model: {stored_base.name} had "
                f"other {difference} than {base.name}."
            )

    def restore(self, policy: Policy, optimizer: Any, lr_scheduler: Any) -> None:
        """Load the weights, the optimizer's state and the learning rate schedule's state."""
        states = load_torch_file(self.directory / OPTIMIZER_FILE)
        try:
            load_policy_weights(policy, self.directory)
        except (SafetensorError, RuntimeError) as error:
            raise ValueError(f"{self.directory} is damaged: {error}") from error
        optimizer.load_state_dict(states["optimizer"])
        if optimizer.scaler and states["scaler"]:
            optimizer.scaler.load_state_dict(states["scaler"])
        if "lr_scheduler" in states:  # Format version 1 had a constant learning rate.
            lr_scheduler.load_state_dict(states["lr_scheduler"])


def _read_state(directory: Path) -> CheckpointState:
    try:
        content = json.loads((directory / STATE_FILE).read_bytes())
        format_version = content["format_version"]
        if format_version <= FORMAT_VERSION:
            del content["format_version"]
            state = CheckpointState(**content | {"base_model": BaseModel.from_dict(content["base_model"])})
            if missing_names := {"rewards", "photos_per_step", "lora"} - state.settings.keys():
                raise KeyError(*missing_names)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{directory} is damaged: {STATE_FILE} is not a valid trainer state ({error!r}).") from error
    if format_version > FORMAT_VERSION:
        raise ValueError(f"{directory} was written by a newer release. Upgrade tsgrpo_diffusers.")
    if format_version == 1:
        state.settings = _VERSION_1_SETTINGS | state.settings
        state.schedule_settings = {"max_steps": max(_VERSION_1_MAX_STEPS, state.global_step)}
        if state.settings.get("dataset") == _VERSION_1_SAMPLE_DIGEST:
            del state.settings["dataset"]
    return state


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
