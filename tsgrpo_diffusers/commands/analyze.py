"""Measure how much each sampling step affects a reward, and fit a temporal weight for a recipe."""

import argparse

from ..utils.filesystem import check_empty_directory, to_path, write_text


def run(argv: list[str]) -> None:
    """Run `tsgrpo analyze`."""
    parser = argparse.ArgumentParser(prog="tsgrpo analyze", description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("dataset", help="a directory of dark images, or a Hub id")
    parser.add_argument(
        "-o", "--output", type=to_path, required=True, help="a new directory for the plot and the settings"
    )
    parser.add_argument("--model", help="default: compact-base")
    parser.add_argument("--reward", help="default: clipiqa")
    parser.add_argument("--num-photos", type=int, help="default: 32")
    parser.add_argument("--num-branches", type=int, help="default: 8")
    parser.add_argument("--resolution", type=int, help="side of the crop that the reward scores; default: 128")
    parser.add_argument("--seed", type=int, help="default: 0")
    parser.add_argument("--device", help="by default the accelerator, if there is one")
    options = vars(parser.parse_args(argv))
    output_directory = options.pop("output")
    check_empty_directory(output_directory, "Choose another directory.")

    from ..evaluation.branching import analyze

    analysis = analyze(**options)
    settings = "".join(f"{name}: {value}\n" for name, value in analysis.get_settings().items())
    analysis.save_plot(output_directory / "branching.png")
    write_text(output_directory / "temporal_weight.yaml", settings)
    print("Relative variance at each step:", *(f"{value:.2f}" for value in analysis.importance))
    print(f"Wrote {output_directory}. For a recipe:\n{settings}", end="")
