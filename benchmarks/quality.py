"""Every quality table of docs/results.md: `python benchmarks/quality.py DATA [SECTION]...`.

DATA holds `validation/{lol,lolv2-syn,sice,mefb,polyu}` and `test/lol-v1`, each with `low` and `high`; and the unpaired
`validation/exdark` and `test/{dicm,lime}`.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tsgrpo_diffusers import LightenDiffusionPipeline, evaluate
from tsgrpo_diffusers.evaluation.tables import format_table
from tsgrpo_diffusers.metrics.reference import compute_psnr
from tsgrpo_diffusers.models.tone_mapping import multiply_odds
from tsgrpo_diffusers.photos.discovery import find_images
from tsgrpo_diffusers.pipelines.image_processor import preprocess_image
from tsgrpo_diffusers.utils.pixels import compute_luma, to_float

type Enhancer = Callable[[Tensor], Tensor]


def read_images(directory: Path) -> list[Tensor]:
    return [to_float(preprocess_image(path).pixels)[None] for path in find_images(directory)]


def measure_night_images(enhance: Enhancer, images: list[Tensor]) -> list[str]:
    """Return the shadow level, the mean level, the overexposed share and the lamp shift."""
    shadow_levels, mean_levels, overexposed_shares, lamp_shifts = [], [], [], []
    for image in images:
        result, (height, width) = enhance(image), image.shape[2:]
        input_cells, output_cells = (F.avg_pool2d(compute_luma(pixels), 8) for pixels in (image, result))
        is_shadow = (input_cells > 0.02) & (input_cells < 0.12)
        if is_shadow.float().mean() >= 0.05:
            shadow_levels.append(output_cells[is_shadow].mean())
        mean_levels.append(compute_luma(result).mean())
        overexposed_shares.append(((image.amax(1) < 0.8) & (result.amax(1) >= 0.95)).float().mean())
        with_lamp = image.clone()
        with_lamp[..., height * 45 // 100 : height * 55 // 100, width // 5 : width * 3 // 10] = 1
        lamp_shifts.append(255 * (enhance(with_lamp) - result)[..., width // 2 :].mean().abs())
    return [
        f"{np.mean(shadow_levels):.3f}",
        f"{np.mean(mean_levels):.3f}",
        f"{100 * np.mean(overexposed_shares):.2f} %",
        f"{np.mean(lamp_shifts):.1f}, {np.max(lamp_shifts):.1f}",
    ]


def measure_well_lit_images(enhance: Enhancer, images: list[Tensor]) -> list[str]:
    """Return the PSNR against the images themselves, and the largest fall in mean level over rising exposures."""
    drops = []
    for image in images:
        small = F.avg_pool2d(image, 4)
        levels = np.array(
            [enhance(multiply_odds(small, gain).clamp(0, 1)).mean() for gain in np.geomspace(0.05, 1, 7).tolist()]
        )
        drops.append(255 * (np.maximum.accumulate(levels) - levels).max())
    psnr = np.mean([compute_psnr(enhance(image), image).item() for image in images])
    return [f"{psnr:.1f} dB", f"{np.mean(drops):.1f}, {np.max(drops):.1f}"]


def report_validation(args: argparse.Namespace) -> None:
    sets = [args.data / "validation" / name for name in ("lol", "lolv2-syn", "sice", "mefb")]
    print(evaluate(sets, models=args.model, metrics=["psnr", "ssim"]).table())


def report_perceptual(args: argparse.Namespace) -> None:
    sets = [args.data / "validation" / name for name in ("lol", "exdark")]
    print(evaluate(sets, models=args.model, metrics=["clipiqa", args.niqe], include_input=False).table())


def report_behavior(args: argparse.Namespace) -> None:
    night, well_lit = read_images(args.data / "validation/exdark"), read_images(args.data / "validation/lol/high")
    rows = [["model", "shadow level", "mean level", "overexposed", "lamp shift", "well-lit", "exposure drop"]]
    for name in args.model:
        pipeline = LightenDiffusionPipeline.from_pretrained(name)

        def enhance(image: Tensor, pipeline: LightenDiffusionPipeline = pipeline) -> Tensor:
            return pipeline(image, output_type="pt").images

        rows.append([name, *measure_night_images(enhance, night), *measure_well_lit_images(enhance, well_lit)])
    print(format_table(rows, "markdown"))


def report_denoiser(args: argparse.Namespace) -> None:
    autoencoder = LightenDiffusionPipeline.from_pretrained(args.model[0]).autoencoder
    pairs = zip(*(read_images(args.data / "validation/polyu" / half) for half in ("low", "high")), strict=True)
    gains = [compute_psnr(autoencoder.denoise(noisy), clean) - compute_psnr(noisy, clean) for noisy, clean in pairs]
    print(f"PSNR gained on PolyU by the denoiser alone: {torch.cat(gains).mean():.2f} dB")


def report_test(args: argparse.Namespace) -> None:
    print(
        evaluate(
            args.data / "test/lol-v1", models=args.model, metrics=["psnr", "ssim", "lpips", args.niqe, "clipiqa"]
        ).table()
    )
    sets = [args.data / "test" / name for name in ("dicm", "lime")]
    print(evaluate(sets, models=args.model, metrics=[args.niqe, "clipiqa"], include_input=False).table())


SECTIONS = {
    "validation": report_validation,
    "perceptual": report_perceptual,
    "behavior": report_behavior,
    "denoiser": report_denoiser,
    "test": report_test,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("sections", nargs="*", choices=list(SECTIONS), metavar="SECTION", help="by default all")
    parser.add_argument("--model", action="append", help="repeatable; by default compact-base and compact")
    parser.add_argument("--niqe", default="niqe", help="niqe=FILE gives NIQE's parameters as a local file")
    arguments = parser.parse_args()
    arguments.model = arguments.model or ["compact-base", "compact"]
    with torch.no_grad():
        for section in arguments.sections or SECTIONS:
            SECTIONS[section](arguments)
