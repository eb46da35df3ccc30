"""Tune a low-light enhancer with GRPO. Copy this script, and edit it to use your own model, data or rewards.

    accelerate launch examples/train_grpo.py                              # on sample images
    accelerate launch examples/train_grpo.py --dataset my_dark_photos     # on yours
    accelerate launch examples/train_grpo.py examples/recipes/lora.yaml --dataset my_dark_photos --max_steps 100

`--help` lists every setting.
"""

import sys

from tsgrpo_diffusers import GRPOLowLightTrainer
from tsgrpo_diffusers.commands import run_with_error_reporting
from tsgrpo_diffusers.commands.training_arguments import parse_training_arguments
from tsgrpo_diffusers.trainer.script import get_peft_config, open_datasets, train_and_save


def main() -> None:
    script_args, training_args = parse_training_arguments()

    # A name or path, or a pipeline that you have loaded with `LightenDiffusionPipeline.from_pretrained`.
    model = script_args.model

    # Names, or callables from images of shape (batch_size, 3, height, width) to one score per image, for example:
    #     reward_funcs = [lambda images: -(images.mean((1, 2, 3)) - 0.5).abs(), "fidelity"]
    reward_funcs = script_args.reward_funcs

    # Directories, or `datasets` datasets with an `image` column.
    with open_datasets(script_args) as (train_dataset, eval_dataset):
        trainer = GRPOLowLightTrainer(
            model=model,
            reward_funcs=reward_funcs,
            args=training_args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            peft_config=get_peft_config(script_args),
        )
        train_and_save(trainer, script_args)  # With --push_to_hub, this also pushes.


if __name__ == "__main__":
    sys.exit(run_with_error_reporting(main, "train_grpo.py"))
