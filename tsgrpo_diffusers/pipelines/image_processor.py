"""Conversions between what users pass or receive and what the autoencoders take."""

import os
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..photos.color import apply_transfer_curve, get_transfer_curve, invert_transfer_curve
from ..photos.photo import Photo, check_image_size
from ..photos.reading import convert_pil_image, read_photo
from ..utils.content import erase_hidden_pixels
from ..utils.pixels import quantize, to_float

type ImageInput = str | os.PathLike[str] | Image.Image | np.ndarray | Tensor | Photo

OUTPUT_TYPES = ("pil", "np", "pt", "native", "latent")
PIXEL_DTYPES = ("uint8", "uint16", "float16", "bfloat16", "float32", "float64")


@dataclass(frozen=True)
class InputImage:
    """One validated image."""

    pixels: Tensor
    """Shape `(3, height, width)`, with sRGB's transfer curve: uint8, uint16, or floating point in [0, 1]."""
    alpha: Tensor | None = None
    """Shape `(1, height, width)`."""
    source_encoding: tuple[np.ndarray, np.dtype] | None = None
    """The file's own transfer curve and dtype, if `pixels` were converted from them."""


def split_batch(images: Any) -> list[ImageInput]:
    """Return one image, a list, or a batched array or tensor as a list of images."""
    is_batch = isinstance(images, list | tuple) or getattr(images, "ndim", None) == 4
    image_list = list(images) if is_batch else [images]
    if not image_list:
        raise ValueError("`image` is empty: there are no images to enhance.")
    return image_list


def preprocess_image(image: ImageInput) -> InputImage:
    """Read and validate one image. Arrays and tensors are not copied.

    Raises:
        TypeError: If `image` has an unsupported type.
        ValueError: If its shape, dtype, range or size is invalid, or its file cannot be read.
    """
    if isinstance(image, str | os.PathLike):
        image = read_photo(image)
    elif isinstance(image, Image.Image):
        image = convert_pil_image(image)
    if not isinstance(image, Photo):
        return InputImage(_convert_pixels(image).expand(3, -1, -1))
    alpha = None if image.alpha is None else _convert_pixels(image.alpha)
    if (curve := get_transfer_curve(image)) is None:
        return InputImage(_convert_pixels(image.rgb), alpha)
    return InputImage(_convert_pixels(apply_transfer_curve(image.rgb, curve)), alpha, (curve, image.rgb.dtype))


def downscale_image(image: InputImage, factor: int) -> InputImage:
    """Average blocks of `factor`×`factor` pixels, in the image's own dtype."""
    if factor == 1:
        return image

    def average_blocks(pixels: Tensor) -> Tensor:
        strips = pixels.split(64 * factor, 1)  # So that a large image is never held as floats.
        averages = [F.avg_pool2d(to_float(strip), factor, ceil_mode=True) for strip in strips]
        return quantize(torch.cat(averages, 1), pixels.dtype)

    alpha = None if image.alpha is None else average_blocks(image.alpha)
    return replace(image, pixels=average_blocks(erase_hidden_pixels(image.pixels, image.alpha)), alpha=alpha)


def get_output_dtype(image: InputImage, output_type: str) -> torch.dtype:
    """Return the dtype in which to assemble the result, so that a large image is held as floats only on request."""
    if output_type == "native" and not image.pixels.is_floating_point():
        return image.pixels.dtype
    return torch.uint8 if output_type == "pil" else torch.float32


def postprocess_image(pixels: Tensor, image: InputImage, output_type: str) -> Any:
    """Convert a result of shape `(height, width, 3)`, in the dtype from `get_output_dtype`, to `output_type`."""
    if output_type == "pt":
        return pixels.permute(2, 0, 1)
    if output_type == "native" and image.source_encoding:
        return invert_transfer_curve(pixels.numpy(), *image.source_encoding)
    return Image.fromarray(pixels.numpy()) if output_type == "pil" else pixels.numpy()


def collate_results(results: list[Any], output_type: str) -> Any:
    """Stack arrays or tensors of one shape. Other results stay a list."""
    if output_type in ("pil", "native") or len({result.shape for result in results}) > 1:
        return results
    if len(results) == 1:
        return results[0][None]  # Stacking would copy a large image.
    return np.stack(results) if output_type == "np" else torch.stack(results)


def _convert_pixels(image: Any) -> Tensor:
    """Return an array or tensor as a tensor of shape `(1 or 3, height, width)`."""
    if not isinstance(image, np.ndarray | Tensor):
        raise TypeError(f"An image must be a path, a PIL image, an array or a tensor, got {type(image).__name__}.")
    is_array, shape = isinstance(image, np.ndarray), tuple(image.shape)
    if 0 in shape or not (len(shape) == 2 or (len(shape) == 3 and shape[-1 if is_array else 0] in (1, 3))):
        layout = "an array of shape (height, width[, 3])" if is_array else "a tensor of shape ([3, ]height, width)"
        raise ValueError(f"Expected {layout}, got {shape}.")
    if (dtype := str(image.dtype).removeprefix("torch.")) not in PIXEL_DTYPES:
        raise ValueError(f"An image's dtype must be uint8, uint16 or floating point, got {dtype}.")

    if isinstance(image, np.ndarray):
        # torch warns about a read-only array, which is never written here, and cannot view negative strides.
        array = np.atleast_3d(image if min(image.strides) >= 0 else image.copy())
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            pixels = torch.from_numpy(array).permute(2, 0, 1)
    else:
        pixels = image.detach() if image.ndim == 3 else image.detach()[None]
    check_image_size(pixels.shape[2], pixels.shape[1])
    if pixels.is_floating_point():
        low, high = float(pixels.min()), float(pixels.max())
        if np.isnan(low):
            raise ValueError("The image contains NaN.")
        if low < 0 or high > 1:
            raise ValueError(f"A floating-point image must be in the range [0, 1], got [{low:g}, {high:g}].")
    return pixels.float() if pixels.dtype == torch.float64 else pixels  # MPS has no float64.
