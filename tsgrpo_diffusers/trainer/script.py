"""What a training script needs beside the trainer. `tsgrpo train` and `examples/train_grpo.py` share it."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from peft import LoraConfig

from ..data.datasets import DatasetSource, load_dataset
from ..data.sample_images import SAMPLE_NOTICE, write_sample_images
from ..utils.hub import is_hub_id
from .grpo_config import GRPOLowLightConfig, define_setting
from .grpo_trainer import GRPOLowLightTrainer


@dataclass
class ScriptArguments:
    """The trainer's arguments other than its config, as flags."""

    model: str | None = define_setting(
        None, "A shipped model, directory, Hub id or checkpoint; by default compact-base."
    )
    dataset: str | None = define_setting(None, "A directory of dark images, or a Hub id.")
    dataset_train_split: str = define_setting("train", "The split of a Hub dataset to train on.")
    dataset_streaming: bool = define_setting(False, "Stream a Hub dataset instead of downloading it first.")
    eval_dataset: str | None = define_setting(None, "Held-out dark images: a directory or a Hub id.")
    dataset_test_split: str = define_setting("test", "The split of a Hub eval_dataset.")
    reward_funcs: list[str] | None = define_setting(None, "By default clipiqa, fidelity, exposure and color.")
    resume_from_checkpoint: str | None = define_setting(None, "A checkpoint; with no value, the newest in output_dir.")
    use_peft: bool = define_setting(False, "Train a LoRA adapter.")
    lora_r: int = define_setting(8, "LoRA's rank.")
    lora_alpha: int = define_setting(16, "LoRA's alpha.")
    lora_target_modules: list[str] | None = define_setting(
        None, "By default the residual blocks, attention and conv_out."
    )

    def get_checkpoint(self) -> str | bool | None:
        """Return the argument for `GRPOLowLightTrainer.train`."""
        value = self.resume_from_checkpoint
        return {"true": True, "false": False}.get(str(value).lower(), value)


def get_peft_config(script_args: ScriptArguments) -> LoraConfig | None:
    """Return the LoRA configuration, or `None` without `use_peft`."""
    if not script_args.use_peft:
        return None
    return LoraConfig(
        r=script_args.lora_r, lora_alpha=script_args.lora_alpha, target_modules=script_args.lora_target_modules
    )


@contextmanager
def open_datasets(script_args: ScriptArguments) -> Iterator[tuple[DatasetSource, DatasetSource | None]]:
    """Yield the training and evaluation datasets. Without a `dataset`, they are temporary sample images."""
    train_dataset: DatasetSource | None = script_args.dataset
    eval_dataset: DatasetSource | None = script_args.eval_dataset
    if train_dataset is not None and is_hub_id(train_dataset):
        train_dataset = load_dataset(train_dataset, script_args.dataset_train_split, script_args.dataset_streaming)
    if eval_dataset is not None and is_hub_id(eval_dataset):
        eval_dataset = load_dataset(eval_dataset, script_args.dataset_test_split)
    if train_dataset is not None:
        yield train_dataset, eval_dataset
        return
    print(SAMPLE_NOTICE)
    with tempfile.TemporaryDirectory() as temporary_directory:
        train_directory, held_out_directory = write_sample_images(Path(temporary_directory))
        yield train_directory, held_out_directory if eval_dataset is None else eval_dataset


def create_trainer(
    script_args: ScriptArguments,
    args: GRPOLowLightConfig,
    train_dataset: DatasetSource,
    eval_dataset: DatasetSource | None,
) -> GRPOLowLightTrainer:
    """Return the trainer that the arguments describe."""
    peft_config = get_peft_config(script_args)
    return GRPOLowLightTrainer(
        script_args.model, script_args.reward_funcs, args, train_dataset, eval_dataset, peft_config
    )


def train_and_save(trainer: GRPOLowLightTrainer, script_args: ScriptArguments) -> None:
    """Train or resume, save the model into `output_dir`, and push it if `push_to_hub` is set."""
    trainer.train(script_args.get_checkpoint())
    trainer.save_model()
    trainer.accelerator.print(f"Saved. Try it with: tsgrpo enhance PHOTOS -o OUTPUT --model {trainer.args.output_dir}")
    trainer.accelerator.end_training()
