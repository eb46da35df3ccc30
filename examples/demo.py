"""Tune `compact-base` for a few minutes with all four rewards, and show what changed on held-out images."""

import argparse
import sys
import time
from pathlib import Path

from tsgrpo_diffusers import GRPOLowLightConfig, GRPOLowLightTrainer
from tsgrpo_diffusers.commands import run_with_error_reporting
from tsgrpo_diffusers.trainer.script import ScriptArguments, open_datasets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a directory of your own dark photos, of which some are held out")
    parser.add_argument("--output", type=Path, default=Path(time.strftime("runs/demo-%Y%m%d-%H%M%S")))
    parser.add_argument("--minutes", type=float, default=4.5)
    args = parser.parse_args()

    with open_datasets(ScriptArguments(dataset=args.data)) as (train_dataset, eval_dataset):
        trainer = GRPOLowLightTrainer(
            model="compact-base",
            reward_funcs=["clipiqa", "fidelity", "exposure", "color"],
            args=GRPOLowLightConfig(output_dir=str(args.output / "model"), max_minutes=args.minutes, eval_steps=50),
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
        )
        trainer.train()
    trainer.save_model()
    print("Fidelity is the distance from the starting model, so it starts at its best value, zero.")
    print(f"The tuned model is in {trainer.args.output_dir}.")


if __name__ == "__main__":
    sys.exit(run_with_error_reporting(main, "demo.py"))
