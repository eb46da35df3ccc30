"""Score the input, models and other tools' outputs on one or more sets of dark images."""

import argparse
import os
import sys

from ..photos.discovery import find_files
from ..photos.formats import FORMATS
from ..utils.filesystem import InputGuard, to_path


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Parse and validate the arguments of `tsgrpo evaluate`."""
    parser = argparse.ArgumentParser(prog="tsgrpo evaluate", description=__doc__)
    parser.add_argument(
        "dark", nargs="+", metavar="DARK_DIR", help="dark images, a LOL directory, or a parent of several sets"
    )
    parser.add_argument("--reference", metavar="DIR", help="the well-lit versions, paired by name")
    parser.add_argument(
        "--model", action="append", default=[], help="repeat to compare; compact if there is no --outputs"
    )
    parser.add_argument(
        "--outputs", action="append", default=[], metavar="DIR", help="another tool's results; repeatable"
    )
    parser.add_argument(
        "--metrics", help="metrics or rewards, such as psnr,lpips,niqe,exposure; NAME=FILE gives local weights"
    )
    parser.add_argument("--format", choices=["text", "markdown", "csv"], default="markdown", help="the table's format")
    parser.add_argument("--json", type=to_path, metavar="FILE", help="write every score and interval")
    parser.add_argument("--sheet", type=to_path, metavar="FILE", help="write a comparison image")
    parser.add_argument("--device", help="by default the accelerator, if there is one")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an existing report; inputs are never replaced"
    )
    args = parser.parse_args(argv)
    if args.sheet and args.sheet.suffix.lower() not in FORMATS:
        parser.error(f"--sheet must name an image file, such as sheet.jpg, got {args.sheet}")
    if args.json and args.json.suffix.lower() in FORMATS:
        parser.error(f"--json must not name an image file, got {args.json}")
    return args


def run(argv: list[str]) -> None:
    """Run `tsgrpo evaluate`."""
    args = parse_arguments(argv)
    metrics = [name.strip() for name in args.metrics.split(",")] if args.metrics else None
    for path in filter(None, (args.json, args.sheet)):
        if path.exists() and not args.overwrite:
            raise FileExistsError(f"{path} already exists. --overwrite replaces it.")
        if path.exists():
            _create_input_guard(args, metrics or [], path.suffix.lower()).check_output(path)

    from ..evaluation.evaluator import evaluate

    sys.path.append(os.getcwd())  # For rewards given as module:function.
    models = args.model or ([] if args.outputs else ["compact"])
    evaluation = evaluate(args.dark, args.reference, models, args.outputs, metrics, args.device)
    if args.json:
        evaluation.save_json(args.json)
    if args.sheet:
        evaluation.save_sheet(args.sheet)
    print(evaluation.table(args.format))
    if args.format == "csv" and evaluation.warnings:
        print(*evaluation.warnings, sep="\n", file=sys.stderr)


def _create_input_guard(args: argparse.Namespace, metrics: list[str], suffix: str) -> InputGuard:
    """Protect the images, the models' files and the metrics' weights, as far as they have the suffix `suffix`."""
    image_directories = [*args.dark, args.reference, *args.outputs] if suffix in FORMATS else []
    model_paths = args.model if suffix not in FORMATS else []
    paths = [
        to_path(name)
        for name in (*image_directories, *model_paths, *(spec.partition("=")[2] for spec in metrics))
        if name
    ]
    return InputGuard(file for path in paths for file in (find_files(path, {suffix}) if path.is_dir() else [path]))
