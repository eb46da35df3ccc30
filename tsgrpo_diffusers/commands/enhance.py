"""Brighten photos, camera RAW files and videos. Each keeps its format, size, depth, color encoding and metadata."""

import argparse
import gc
import sys
import time
from collections import Counter
from dataclasses import fields
from pathlib import Path

from tqdm import tqdm

from ..enhancement.tasks import Task, build_enhancement_tasks
from ..photos.formats import FORMATS
from ..utils.adjustments import Adjustments
from ..utils.filesystem import to_path
from ..utils.imports import hide_modules, pause_garbage_collection

UNUSED_BY_SHIPPED_MODELS = ("kernels", "peft", "scipy", "torchvision", "transformers", "triton")
"""diffusers imports these if they are installed, which takes as long as importing torch. Adapters need them."""


def parse_arguments(argv: list[str]) -> argparse.Namespace:
    """Parse and validate the arguments of `tsgrpo enhance`."""
    parser = argparse.ArgumentParser(prog="tsgrpo enhance", description=__doc__)
    parser.add_argument(
        "inputs", nargs="+", type=to_path, metavar="INPUT", help="files, or directories to search recursively"
    )
    parser.add_argument("-o", "--output", type=to_path, required=True, help="a directory, or a file name for one input")
    parser.add_argument(
        "--model", default="compact", help="compact (default), compact-base, a directory, Hub id or checkpoint"
    )
    parser.add_argument("--revision", help="the model's revision: v1 or v2 for a shipped model")
    parser.add_argument("--base-model", help="the location of an adapter's base, if it has moved")
    parser.add_argument("--strength", type=float, default=1.0, help="from 0, the input, to 1 (default)")
    for field in fields(Adjustments):
        low, high = field.metadata["range"]
        description = f"{field.metadata['help']}: {low} to {high} (default {field.default})"
        parser.add_argument(f"--{field.name}", type=float, default=field.default, help=description)
    parser.add_argument(
        "--tone-from", type=to_path, metavar="FILE", help="apply this image's curves and white balance to all"
    )
    parser.add_argument("--seed", type=int, default=0, help="determines the initial noise (default 0)")
    parser.add_argument("--device", help="cpu, cuda, mps, ...; by default the accelerator, if there is one")
    parser.add_argument(
        "--dtype", choices=["float32", "bfloat16", "float16"], default="float32", help="the networks' precision"
    )
    parser.add_argument(
        "--format",
        type=lambda name: name.lower().lstrip("."),
        choices=[suffix.lstrip(".") for suffix in FORMATS],
        help="convert images to this format",
    )
    parser.add_argument(
        "--compare", action="store_true", help="also write NAME.compare.EXT, before and after side by side"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace existing outputs; inputs are never replaced")
    args = parser.parse_args(argv)
    if not 0 <= args.strength <= 1:
        parser.error(f"--strength must be between 0 and 1, got {args.strength}")
    if not 0 <= args.seed < 2**63:
        parser.error(f"--seed must be between 0 and 2**63, got {args.seed}")
    args.adjustments = Adjustments(**{field.name: getattr(args, field.name) for field in fields(Adjustments)})
    return args


def run(argv: list[str]) -> int:
    """Run `tsgrpo enhance`. The exit status is 1 if any file failed."""
    args, start_time = parse_arguments(argv), time.perf_counter()
    directory_errors: list[OSError] = []
    tasks = build_enhancement_tasks(
        args.inputs,
        args.output,
        suffix=args.format and f".{args.format}",
        compare=args.compare,
        overwrite=args.overwrite,
        other_inputs=[args.tone_from] if args.tone_from else [],
        on_error=directory_errors.append,
    )
    for error in directory_errors:
        print(f"Failed: {error.filename}: {error.strerror}", file=sys.stderr)
    pending_tasks = tasks if args.overwrite else [task for task in tasks if _report_existing_targets(task)]
    counts, omissions = _run_tasks(pending_tasks, args) if pending_tasks else (Counter(), Counter())

    failure_count = counts["failed"] + len(directory_errors)
    summary = f"{counts['enhanced']} enhanced, {len(tasks) - len(pending_tasks)} kept, {failure_count} failed"
    if counts["needs_extra"]:
        summary += f", {counts['needs_extra']} skipped for a missing package"
    print(f"{summary}, in {time.perf_counter() - start_time:.1f} s. Output: {args.output}")
    if omissions:
        print("Left out of the outputs:", ", ".join(f"{name} ({count})" for name, count in omissions.items()))
    return int(failure_count + counts["needs_extra"] > 0)


def _report_existing_targets(task: Task) -> bool:
    """Name the task's outputs that exist, and return whether any remains to be written."""
    existing_targets = list(filter(Path.exists, task.targets))
    for target in existing_targets:
        print(f"Kept {target}, which already exists. --overwrite replaces it.", file=sys.stderr)
    return len(existing_targets) < len(task.targets)


def _run_tasks(tasks: list[Task], args: argparse.Namespace) -> tuple[Counter[str], Counter[str]]:
    """Return the number of files with each outcome, and with each kind of omitted content."""
    with pause_garbage_collection():
        from ..loaders.sources import SHIPPED_MODELS

        with hide_modules(*(UNUSED_BY_SHIPPED_MODELS if args.model in SHIPPED_MODELS else ())):
            from ..enhancement.batch import enhance_files, load_pipeline
            from ..enhancement.options import EnhancementOptions
        # Frozen objects are exempt from the garbage collection at exit, which takes as long as importing torch.
        # If triton is imported, it reports them as leaks on stderr.
        if "triton" not in sys.modules:
            gc.freeze()

    pipeline = load_pipeline(args.model, args.base_model, args.device, args.dtype, args.revision)
    tone = pipeline.compute_tone(args.tone_from) if args.tone_from else None
    options = EnhancementOptions(args.strength, args.seed, args.adjustments, tone)
    counts: Counter[str] = Counter()
    omissions: Counter[str] = Counter()
    outcomes = enhance_files(pipeline, tasks, options, args.overwrite)
    for outcome in tqdm(outcomes, total=len(tasks), unit="file", leave=False, disable=None):
        counts["needs_extra" if outcome.needs_extra else "failed" if outcome.error else "enhanced"] += 1
        omissions.update(outcome.omitted_content)
        if outcome.error:
            tqdm.write(f"{'Skipped' if outcome.needs_extra else 'Failed'}: {outcome.error}", file=sys.stderr)
    return counts, omissions
