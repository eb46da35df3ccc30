"""Sensor noise, quantization and JPEG compression, batched on any device."""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ..utils.pixels import apply_box_filter
from .random_parameters import sample_integer, sample_log_uniform, sample_mask, sample_uniform

# The quantization tables of ITU-T T.81, Annex K.
LUMA_TABLE = """16 11 10 16 24 40 51 61 12 12 14 19 26 58 60 55 14 13 16 24 40 57 69 56 14 17 22 29 51 87 80 62
18 22 37 56 68 109 103 77 24 35 55 64 81 104 113 92 49 64 78 87 103 121 120 101 72 92 95 98 112 100 103 99"""
CHROMA_TABLE = "17 18 24 47 99 99 99 99 18 21 26 66 99 99 99 99 24 26 56 99 99 99 99 99 47 66" + " 99" * 38
RGB_TO_YCBCR = [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]


@cache
def _get_constants(device: torch.device) -> dict[str, Tensor]:
    index = torch.arange(8.0)
    dct = torch.cos((2 * index + 1) * index[:, None] * math.pi / 16) / 2
    dct[0] /= math.sqrt(2)
    green_kernel = torch.tensor([[0.0, 1, 0], [1, 4, 1], [0, 1, 0]])
    red_blue_kernel = torch.tensor([[1.0, 2, 1], [2, 4, 2], [1, 2, 1]])
    constants = {
        "dct": torch.kron(dct, dct),
        "luma_table": torch.tensor([float(value) for value in LUMA_TABLE.split()]),
        "chroma_table": torch.tensor([float(value) for value in CHROMA_TABLE.split()]),
        "to_ycbcr": torch.tensor(RGB_TO_YCBCR),
        "to_rgb": torch.tensor(RGB_TO_YCBCR).inverse(),
        "bayer_mask": torch.tensor([[[1.0, 0], [0, 0]], [[0, 1], [1, 0]], [[0, 0], [0, 1]]]),
        "demosaic_kernel": torch.stack([red_blue_kernel, green_kernel, red_blue_kernel])[:, None] / 4,
    }
    return {name: value.to(device) for name, value in constants.items()}


def compress_jpeg(images: Tensor, quality: Tensor, is_subsampled: Tensor) -> Tensor:
    """Simulate a baseline JPEG round trip with per-image settings, which the codecs cannot batch on a GPU.

    Args:
        images: Shape `(batch_size, 3, height, width)`, in [0, 1]. The sides must be multiples of 16.
        quality: Shape `(batch_size, 1, 1, 1)`, from 50 to 100.
        is_subsampled: Shape `(batch_size, 1, 1, 1)`: 4:2:0 where true, and 4:4:4 elsewhere.

    Returns:
        The decoded images, in multiples of 1/255.
    """
    constants = _get_constants(images.device)

    def quantize_planes(planes: Tensor, table: Tensor) -> Tensor:
        step = (table * (2 - quality[..., None] / 50)).round().clamp(min=1)
        blocks = F.pixel_unshuffle(planes, 8).unflatten(1, (-1, 64)).movedim(2, -1)
        coefficients = (blocks @ constants["dct"].T / step).round() * step
        return F.pixel_shuffle((coefficients @ constants["dct"]).movedim(-1, 2).flatten(1, 2), 8).round()

    ycbcr = torch.einsum("ij,bjhw->bihw", constants["to_ycbcr"], images * 255).round()
    luma = quantize_planes(ycbcr[:, :1] - 128, constants["luma_table"]) + 128
    half_chroma = quantize_planes(F.avg_pool2d(ycbcr[:, 1:], 2), constants["chroma_table"])
    full_chroma = quantize_planes(ycbcr[:, 1:], constants["chroma_table"])
    chroma = torch.where(is_subsampled, F.interpolate(half_chroma, scale_factor=2, mode="bilinear"), full_chroma)
    rgb = torch.einsum("ij,bjhw->bihw", constants["to_rgb"], torch.cat([luma, chroma], 1))
    return rgb.round().clamp(0, 255) / 255


def _normalize_variance(noise: Tensor) -> Tensor:
    return noise * noise.square().mean((1, 2, 3), keepdim=True).rsqrt()


def sample_unit_noise(images: Tensor, is_processed: Tensor) -> Tensor:
    """Return noise of unit variance in the shape of `images`, whose sides must be even.

    It is white or demosaiced. Where `is_processed`, in-camera noise reduction has also left luma grain that is
    correlated over 1 to 2 pixels and weaker chroma blotches over 4 to 16, as measured on high-ISO camera JPEGs.
    """
    constants, (height, width) = _get_constants(images.device), images.shape[-2:]
    white = torch.randn_like(images)
    mosaic = white * constants["bayer_mask"].repeat(1, height // 2, width // 2)
    samples = mosaic.sum(1, keepdim=True)
    demosaiced = F.conv2d(mosaic, constants["demosaic_kernel"], padding=1, groups=3)
    demosaiced = demosaiced + (samples - apply_box_filter(samples, 3)) * sample_uniform(images, 0, 0.9)
    noise = torch.where(sample_mask(images, 0.5) & ~is_processed, white, demosaiced)
    scale = sample_integer(11, 20) / 10
    enlarged = F.interpolate(noise[..., : int(height / scale), : int(width / scale)], (height, width), mode="bilinear")
    noise = torch.where(sample_mask(images, 0.1 + 0.25 * is_processed), enlarged, noise)
    noise[:, ::2] *= sample_uniform(images, 1, 1.9, channels=2)  # White balance amplifies red and blue.

    luma = noise.mean(1, keepdim=True)
    chroma = noise - luma
    luma = luma.lerp(1.5 * apply_box_filter(luma, 3), sample_uniform(images, -0.3, 0.8) * is_processed)
    smoothed_chroma = 1.5 * apply_box_filter(chroma, 5)
    chroma = chroma.lerp(smoothed_chroma, sample_uniform(images, 0.4, 1.3).clamp(max=1) * is_processed)
    noise = _normalize_variance(luma * sample_uniform(images, 0.9, 1.6) + chroma * sample_uniform(images, 0.5, 1.3))

    for blotch_size, max_amplitude in ((sample_integer(3, 6), 0.45), (sample_integer(7, 16), 0.25)):
        blotches = torch.randn_like(images[..., ::blotch_size, ::blotch_size])
        blotches = blotches - blotches.mean(1, keepdim=True) * sample_uniform(images, 0.5, 1)
        amplitude = sample_uniform(images, 0, max_amplitude) * (0.25 + 0.75 * is_processed)
        noise = noise + F.interpolate(blotches * amplitude, (height, width), mode="bilinear")
    row_noise = torch.randn_like(images[..., :1]) * sample_uniform(images, 0, 0.15) * sample_mask(images, 0.1)
    return _normalize_variance(noise + row_noise)


def add_sensor_noise(images: Tensor, noise_probability: float | Tensor) -> Tensor:
    """Return the 8-bit files that a camera would save for clean images.

    Args:
        images: Shape `(batch_size, 3, height, width)`, in [0, 1]. The sides must be multiples of 16.
        noise_probability: Probability that an image receives noise. The others are only quantized or compressed.

    Returns:
        Images of the same shape, in multiples of 1/255.
    """
    level = images.mean((1, 2, 3), keepdim=True)
    is_processed = sample_mask(images, (0.35 + 2 * level).clamp(max=0.8))
    # The variance either grows with the signal or, after a camera's S-shaped curve, peaks in the lower midtones.
    growing_variance = 1 + sample_log_uniform(images, 0.3, 30) * images * (1 - images)
    signal = images.lerp(images.mean(1, keepdim=True), sample_uniform(images, 0, 1))
    distance_from_peak = ((signal + 0.02) / sample_log_uniform(images, 0.08, 0.45)).log()
    peaked_variance = 0.4 + 5 * (-distance_from_peak.square() * sample_log_uniform(images, 0.25, 1.2)).exp()
    variance = torch.where(sample_mask(images, 0.25 + 0.45 * is_processed), peaked_variance, growing_variance)
    sigma = sample_log_uniform(images, 0.3, 3.2) * (1 + 4 * level.clamp(max=0.2) * sample_uniform(images, 0, 2))
    sigma = sigma * sample_mask(images, noise_probability) / 255
    noisy = images + sigma * variance.sqrt() * sample_unit_noise(images, is_processed)
    noisy = (noisy.clamp(0, 1) * 255).round() / 255

    quality = torch.where(
        sample_mask(images, 0.5), sample_uniform(images, 66, 92), 100 - sample_log_uniform(images, 2, 45)
    )
    compressed = compress_jpeg(noisy, quality, sample_mask(images, 0.75))
    return torch.where(sample_mask(images, 0.4 + 0.35 * is_processed), compressed, noisy)
