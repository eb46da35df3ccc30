"""Tune a model with GRPO. `examples/train_grpo.py` is the same program, as a script to copy and edit."""

from ..trainer.script import create_trainer, open_datasets, train_and_save
from .training_arguments import parse_training_arguments


def run(argv: list[str]) -> None:
    """Run `tsgrpo train`."""
    script_args, training_args = parse_training_arguments(argv)
    with open_datasets(script_args) as datasets:
        train_and_save(create_trainer(script_args, training_args, *datasets), script_args)
