"""Scoring models, or another tool's outputs, on directories of dark images."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..photos.preview import downscale_pixels
from ..photos.reading import read_photo
from ..pipelines.image_processor import InputImage, preprocess_image
from ..pipelines.pipeline_lighten_diffusion import LightenDiffusionPipeline, resolve_pipeline
from ..rewards.registry import RewardSpec
from ..utils.content import erase_hidden_pixels
from ..utils.devices import select_device
from ..utils.filesystem import InputGuard, PathLike
from ..utils.pixels import quantize, to_float
from .figures import SHEET_CELL_SIZE
from .results import Evaluation
from .samples import Sample, list_samples
from .scorers import Scorer, load_scorers

MAX_EVALUATION_PIXELS = 64_000_000
MAX_SHEET_ROWS = 16
RESERVED_LABELS = ("input", "reference")

type Model = PathLike | LightenDiffusionPipeline


@torch.no_grad()
def evaluate(
    dark: PathLike | Sequence[PathLike],
    reference: PathLike | None = None,
    models: Model | Sequence[Model] | dict[str, Model] = ("compact",),
    outputs: Sequence[PathLike] = (),
    metrics: Sequence[RewardSpec] | None = None,
    device: str | None = None,
    include_input: bool = True,
) -> Evaluation:
    """Score the input, each model and each directory of outputs, one image at a time.

    Args:
        dark: One or more directories: of dark images, in a known paired layout, or of several such sets.
        reference: The well-lit versions, paired by name.
        models: Names for `from_pretrained` or pipelines, optionally as a dict by label.
        outputs: Directories of another tool's results, paired by name.
        metrics: Metrics or rewards. By default psnr, ssim and lpips for sets with references, and niqe and clipiqa if
            any set has none. A reward's `reference` is the first model's result.
        device: By default, the accelerator if there is one.
        include_input: Whether to score the unchanged images too.

    Returns:
        Every score, with methods for means, differences and reports.

    Raises:
        OSError: If a directory, a model or a metric's weights cannot be loaded.
        ValueError: If a file is unreadable, unpaired or over 64 megapixels, or two systems have the same label.
    """
    samples = list_samples([dark] if isinstance(dark, str | os.PathLike) else dark, reference, outputs)
    labeled_models = _label_models(models)
    systems = [label for label, _ in labeled_models] + [os.fspath(directory) for directory in outputs]
    if len({*systems, *RESERVED_LABELS}) < len(systems) + len(RESERVED_LABELS):
        raise ValueError(
            f"Each of {systems} needs its own name, other than input or reference. Write ./name for a directory."
        )

    target_device = select_device(device)
    pipelines = {label: resolve_pipeline(model, target_device) for label, model in labeled_models}
    has_references = {sample.reference is not None for sample in samples}
    default_metrics = ["psnr", "ssim", "lpips"] if True in has_references else []
    default_metrics += ["niqe", "clipiqa"] if False in has_references else []
    scorers = load_scorers(
        metrics or default_metrics,
        lambda: resolve_pipeline(next(iter(pipelines.values()), "compact"), target_device).autoencoder,
        target_device,
    )
    full_reference_metrics = [scorer.name for scorer in scorers if scorer.needs_ground_truth]
    if full_reference_metrics and True not in has_references:
        raise ValueError(f"{', '.join(full_reference_metrics)} cannot be computed without a reference directory.")

    evaluation = Evaluation(
        images=[sample.name for sample in samples],
        image_sets=[sample.set_name for sample in samples],
        variants={scorer.name: scorer.variant for scorer in scorers},
        scores={system: {scorer.name: [] for scorer in scorers} for system in ["input"] * include_input + systems},
        input_guard=InputGuard(path for sample in samples for path in sample.paths),
    )
    for sample in tqdm(samples, "Scoring", leave=False, disable=None):
        _score_sample(sample, pipelines, scorers, target_device, evaluation)
    return evaluation


def _label_models(models: Any) -> list[tuple[str, Model]]:
    if isinstance(models, dict):
        return list(models.items())
    models = [models] if isinstance(models, str | os.PathLike | LightenDiffusionPipeline) else models
    return [
        (os.fspath(model) if isinstance(model, str | os.PathLike) else f"model_{index}", model)
        for index, model in enumerate(models)
    ]


def _score_sample(
    sample: Sample,
    pipelines: dict[str, LightenDiffusionPipeline],
    scorers: list[Scorer],
    device: torch.device,
    evaluation: Evaluation,
) -> None:
    """Append one image's scores, and its row of the sheet, to `evaluation`."""
    photo = read_photo(sample.dark, max_pixels=MAX_EVALUATION_PIXELS)
    dark = preprocess_image(photo)

    def read_counterpart(path: Path) -> Tensor:
        image = preprocess_image(read_photo(path, max_pixels=MAX_EVALUATION_PIXELS))
        if image.pixels.shape != dark.pixels.shape:
            raise ValueError(f"{path} is not the same size as {sample.dark}. Images are never resized to match.")
        return _convert_to_uint8(image.pixels, dark)

    def iterate_results() -> Iterator[tuple[str, Tensor]]:
        for label, pipeline in pipelines.items():
            encoding = pipeline.encode_image(dark)
            latents = pipeline.sample_latents(encoding, torch.Generator().manual_seed(0)).latents[-1]
            pixels = pipeline.render_image(latents, encoding, dark, torch.uint8).permute(2, 0, 1)
            yield label, erase_hidden_pixels(pixels, dark.alpha)
        for label, path in sample.outputs.items():
            yield label, read_counterpart(path)
        yield "input", context["dark"]

    context = {"dark": _convert_to_uint8(dark.pixels, dark)}
    if sample.reference is not None:
        context["ground_truth"] = read_counterpart(sample.reference)
    thumbnails: dict[str, Any] = dict.fromkeys(["input"])  # The first column.
    for system, pixels in iterate_results():
        context.setdefault("reference", pixels)
        thumbnails[system] = _create_thumbnail(pixels)
        for scorer in scorers if system in evaluation.scores else ():
            score = math.nan
            try:
                if sample.reference is not None or not scorer.needs_ground_truth:
                    score = scorer.score(pixels, context, device)
            except ValueError as error:
                evaluation.warnings.append(f"Left out of {scorer.name}: {sample.dark} ({system}): {error}")
            evaluation.scores[system][scorer.name].append(score)

    if len(evaluation.thumbnails) < MAX_SHEET_ROWS:
        if sample.reference is not None:
            thumbnails["reference"] = _create_thumbnail(context["ground_truth"])
        evaluation.thumbnails.append(thumbnails)
        evaluation.file_mode &= photo.file_mode or 0o666


def _convert_to_uint8(pixels: Tensor, dark: InputImage) -> Tensor:
    """Round to 8 bits, with black wherever the dark image is transparent."""
    if pixels.dtype != torch.uint8:
        pixels = torch.cat([quantize(to_float(strip), torch.uint8) for strip in pixels.split(256, 1)], 1)
    return erase_hidden_pixels(pixels, dark.alpha)


def _create_thumbnail(pixels: Tensor) -> Any:
    return downscale_pixels(pixels.permute(1, 2, 0).numpy(), SHEET_CELL_SIZE)
