"""The paper's ablations, for any recipe, at an equal number of steps.

    python examples/ablate.py RECIPE --dataset DARK_PHOTOS --validation PAIRED_SETS --output_dir runs/ablations

Arguments not listed below go to the trainer. The recipe's rewards must be in the order perceptual, fidelity, exposure,
color. Finished runs are kept, so the command can be repeated, or divided between processes with --seeds.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

from tsgrpo_diffusers import GRPOLowLightConfig, evaluate
from tsgrpo_diffusers.commands.training_arguments import parse_training_arguments
from tsgrpo_diffusers.evaluation.tables import format_table
from tsgrpo_diffusers.rewards.registry import DEFAULT_REWARD_WEIGHTS
from tsgrpo_diffusers.trainer.script import ScriptArguments, create_trainer, open_datasets
from tsgrpo_diffusers.utils.filesystem import write_text


class Variant(NamedTuple):
    settings: dict[str, Any]
    omitted_rewards: tuple[int, ...] = ()
    """Indices of the recipe's rewards to leave out."""


SUMMED = {"multi_objective_aggregation": "sum_then_normalize"}
VARIANTS = {
    "all four rewards": Variant({}),
    "standard GRPO": Variant(
        {"window_size": None, "mirrored_noise": False, "temporal_weighting": False, "beta": 0.04, **SUMMED}
    ),
    "perceptual only": Variant({}, omitted_rewards=(1, 2, 3)),
    "perceptual and fidelity": Variant({}, omitted_rewards=(2, 3)),
    "without the sliding window": Variant({"window_size": None}),
    "without temporal weighting": Variant({"temporal_weighting": False}),
    "summed rewards": Variant(SUMMED),
    "batch scaling": Variant({"scale_rewards": "batch"}),
    "without perceptual": Variant({}, omitted_rewards=(0,)),
    "without fidelity": Variant({}, omitted_rewards=(1,)),
    "without exposure": Variant({}, omitted_rewards=(2,)),
    "without color": Variant({}, omitted_rewards=(3,)),
}
# Each run is scored once, at its end, and nothing else of it is kept.
RUN_SETTINGS = {
    "overwrite_output_dir": True,
    "disable_tqdm": True,
    "push_to_hub": False,
    "eval_fraction": 0,
    "save_strategy": "no",
}


def compute_scores(model: Any, args: argparse.Namespace) -> dict[str, float]:
    evaluation = evaluate(args.validation, models={"model": model}, metrics=args.metrics, include_input=False)
    return {metric: evaluation.mean("model", metric) for metric in evaluation.variants}


def run_variant(
    name: str, seed: int, script_args: ScriptArguments, config: GRPOLowLightConfig, args: argparse.Namespace
) -> None:
    directory = Path(config.output_dir, f"{name.replace(' ', '-')}-{seed}")
    if (directory / "result.json").exists():
        return
    settings, omitted_rewards = VARIANTS[name]

    def select_rewards(values: list) -> list:
        return [value for index, value in enumerate(values) if index not in omitted_rewards]

    settings = RUN_SETTINGS | settings | ({"max_minutes": args.minutes, "max_steps": 10**6} if args.minutes else {})
    reward_weights = config.reward_weights and select_rewards(config.reward_weights)
    config = replace(config, output_dir=directory, seed=seed, reward_weights=reward_weights, **settings)
    script_args = replace(script_args, reward_funcs=select_rewards(script_args.reward_funcs))
    with open_datasets(script_args) as (train_dataset, _):
        trainer = create_trainer(script_args, config, train_dataset, None)
        output = trainer.train()
    scores = compute_scores(trainer.model, args)
    result = {"variant": name, "steps": output.global_step, "seconds": output.metrics["seconds"], "scores": scores}
    write_text(directory / "result.json", json.dumps(result))
    print(seed, result, flush=True)


def format_results(output_dir: Path, base_scores: dict[str, float]) -> str:
    """Return a Markdown table of each variant's mean and standard deviation over its seeds."""
    results = [json.loads(path.read_text(encoding="utf-8")) for path in output_dir.glob("*/result.json")]
    rows = [["variant", "runs", "steps", "seconds", *base_scores]]
    rows.append(["the base", "", "0", "0", *(f"{score:.4f}" for score in base_scores.values())])
    for name in VARIANTS:
        if runs := [result for result in results if result["variant"] == name]:
            row = [name, str(len(runs)), *(f"{fmean(run[key] for run in runs):.0f}" for key in ("steps", "seconds"))]
            for metric in base_scores:
                scores = [run["scores"][metric] for run in runs]
                row.append(f"{fmean(scores):.4f}" + (f" ± {stdev(scores):.4f}" if len(scores) > 1 else ""))
            rows.append(row)
    return format_table(rows, "markdown")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--validation", required=True, help="held-out images, as for `tsgrpo evaluate`")
    parser.add_argument("--metrics", default="psnr,ssim,lpips", help="reported beside the perceptual reward")
    parser.add_argument("--minutes", type=float, help="give each run this much training time instead of equal steps")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--variants", default=",".join(VARIANTS))
    args, training_flags = parser.parse_known_args()
    script_args, config = parse_training_arguments(training_flags)
    script_args.reward_funcs = script_args.reward_funcs or list(DEFAULT_REWARD_WEIGHTS)
    args.metrics = [script_args.reward_funcs[0], *args.metrics.split(",")]

    for seed in args.seeds.split(","):
        for name in args.variants.split(","):
            run_variant(name, int(seed), script_args, config, args)
    table = format_results(Path(config.output_dir), compute_scores(script_args.model or "compact-base", args))
    write_text(Path(config.output_dir, "ablations.md"), table + "\n")
    print(table)


if __name__ == "__main__":
    main()
