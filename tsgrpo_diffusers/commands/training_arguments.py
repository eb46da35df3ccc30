"""Parsing a recipe and flags into the trainer's arguments."""

import os
import sys
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import Any, get_args, get_type_hints

from transformers import HfArgumentParser

from ..trainer.grpo_config import GRPOLowLightConfig
from ..trainer.script import ScriptArguments
from .recipes import is_shipped_recipe, read_recipe

DESCRIPTION = "Tune a model with GRPO. Flags override the recipe. With no recipe and no dataset, use sample images."
_FIELD_TYPES = get_type_hints(ScriptArguments) | get_type_hints(GRPOLowLightConfig)
_NULL_VALUES = ("", "none", "null", "~")


def parse_training_arguments(argv: Sequence[str] | None = None) -> tuple[ScriptArguments, GRPOLowLightConfig]:
    """Parse an optional recipe, then flags that override it. The working directory becomes importable, for rewards.

    Args:
        argv: By default, the program's arguments.

    Returns:
        The script's arguments and the trainer's config.

    Raises:
        FileNotFoundError: If the recipe does not exist.
        ValueError: If a setting is unknown or invalid, or would have no effect.
    """
    argv = list(sys.argv[1:] if argv is None else argv)
    has_recipe = bool(argv) and not argv[0].startswith("-")
    recipe = read_recipe(argv.pop(0)) if has_recipe else {}
    recipe_flags = [flag for name, value in recipe.items() for flag in _convert_to_flags(name, value)]
    script_args, args, unknown_flags = _create_parser().parse_args_into_dataclasses(
        recipe_flags + argv, return_remaining_strings=True, look_for_args_file=False
    )
    if unknown_flags:
        name = unknown_flags[0].lstrip("-").partition("=")[0]
        suggestions = "".join(f" Did you mean {match}?" for match in get_close_matches(name, _FIELD_TYPES, n=1))
        raise ValueError(f"Unknown setting {name!r}.{suggestions}")
    if has_recipe and not script_args.dataset:
        raise ValueError("This recipe needs a dataset: add --dataset DIRECTORY.")

    # A shipped recipe's values are defaults: they change between releases, and must not contradict a checkpoint.
    flag_names, recipe_names = _get_setting_names(argv), _get_setting_names(recipe_flags)
    specified_names = flag_names if is_shipped_recipe(recipe) else flag_names | recipe_names
    args.mark_unspecified(args.to_dict().keys() - specified_names)
    lora_names = sorted(name for name in flag_names | recipe_names if name.startswith("lora_"))
    turns_off_recipe_lora = "use_peft" in flag_names and not flag_names.intersection(lora_names)
    if lora_names and not script_args.use_peft and not turns_off_recipe_lora:
        raise ValueError(f"{', '.join(lora_names)} would have no effect without use_peft.")
    sys.path.append(os.getcwd())
    return script_args, args


def _get_setting_names(flags: list[str]) -> set[str]:
    names = (flag[2:].partition("=")[0].replace("-", "_") for flag in flags if flag.startswith("--"))
    return {name.removeprefix("no_") for name in names}


def _create_parser() -> HfArgumentParser:
    parser = HfArgumentParser(
        [ScriptArguments, GRPOLowLightConfig],
        prog="tsgrpo train",
        usage="%(prog)s [RECIPE] [--setting VALUE]...",
        description=DESCRIPTION,
        allow_abbrev=False,
    )
    for action in parser._actions:
        if action.dest == "resume_from_checkpoint":
            action.nargs, action.const = "?", "true"
        if action.nargs == "+":
            action.nargs = "*"
        elif type(None) in get_args(_FIELD_TYPES.get(action.dest)) and callable(action.type):
            action.type = _make_nullable(action.type)
    return parser


def _make_nullable(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    def convert_nullable(text: str) -> Any:
        return None if text.lower() in _NULL_VALUES else convert(text)

    convert_nullable.__name__ = convert.__name__  # argparse names the type in its errors.
    return convert_nullable


def _convert_to_flags(name: str, value: str | list[str]) -> list[str]:
    is_list_field = "list" in str(_FIELD_TYPES.get(name))
    if isinstance(value, str):
        return [] if is_list_field and value.lower() in _NULL_VALUES else [f"--{name}={value}"]
    if name in _FIELD_TYPES and not is_list_field:
        raise ValueError(f"{name} takes one value, not a list.")
    return [f"--{name}", *value]
